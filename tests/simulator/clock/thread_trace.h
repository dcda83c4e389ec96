// Follows one thread through a kernel's PTX, with the launch's real sizes and types. So what the
// thread executes, and which of its loads are in flight together, is what the compiler made it.
#pragma once

#include "tests/simulator/clock/prices.h"
#include "tests/simulator/clock/ptx.h"
#include "tests/simulator/gpu/work.h"

namespace simulator {

struct KernelLaunch {
  const char* mangled_name;
  unsigned blocks;
  unsigned threads;  // of a block
  size_t shared_bytes;
  void** arguments;  // our kernels take one
};

struct ThreadTrace {
  struct Accesses {
    uint64_t first_address = 0;
    int64_t count = 0;
  };

  int64_t cycles = 0;  // if nothing else ran on the multiprocessor
  int64_t instructions = 0;
  int64_t mmas = 0;
  int64_t shared_bytes = 0;  // that it reads from and writes to shared memory
  std::map<const ptx::Instruction*, Accesses> accesses;  // to global memory
};

// The thread is in the middle block, since the first and the last may have less to do. `arrays` is
// all that the kernel reads and writes.
ThreadTrace trace_thread(const ptx::Kernel& kernel, const KernelLaunch& launch, unsigned thread,
                         std::span<const Region> arrays, const pricing::MemorySystem& memory);

}  // namespace simulator
