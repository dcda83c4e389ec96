// What each host thread knows to have finished. That one thread has waited for a copy says nothing
// about another, until the first starts it, ends and is joined, or notifies it.
#pragma once

#include <dlfcn.h>

#include "tests/simulator/gpu/vector_clock.h"

namespace simulator {

struct HostThread {
  VectorClock clock;
  Timestamp now;
  int64_t launches = 0;
  // The mutexes that a notification would go through: the one that it has locked last, and the one
  // that it has only just released.
  const void* locked = nullptr;
  const void* released = nullptr;
};

// The calling thread. Call this under the lock. An OpenMP worker counts as the thread whose loops
// it runs.
HostThread& host_thread();

// Until a process opens a GPU, its threads have nothing to tell each other.
void watch_host_threads();

// Finds the C library's function that one of ours has replaced.
template <class Function>
Function* replaced(Function& /*ours*/, const char* name) {
  // Without the version, older C libraries give the condition variables of before 2003.
  void* function = ::dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");
  return reinterpret_cast<Function*>(function != nullptr ? function : ::dlsym(RTLD_NEXT, name));
}

#define CALL_REPLACED(function, ...)                                        \
  [&] {                                                                     \
    static auto* const original = simulator::replaced(function, #function); \
    return original(__VA_ARGS__);                                           \
  }()

}  // namespace simulator
