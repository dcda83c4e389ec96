// Device memory and pinned memory. A program gets a simulated address, which is protected: the host
// cannot touch device memory through it, nor pinned memory that a GPU may be using. The bytes
// themselves lie at a fixed offset from that address.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simulator {

constexpr int kPinned = -1;
constexpr uintptr_t kPageBytes = 4096;

struct Allocation {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  int gpu = kPinned;
  // Under --no-values, a large allocation holds nothing. Work that touches it is skipped, and gives
  // zeros.
  bool dummy = false;
};

// Returns null if there is too little free memory. `gpu` may be kPinned.
void* allocate(int gpu, size_t bytes);
void release(const Allocation& allocation);

// Whether `allocate` may have given out this address, even if it has been freed. It takes no lock.
bool is_simulated(const void* address);
// Returns null for the host's own memory, and for what has been released.
const Allocation* allocation_at(const void* address);
// Where the bytes of a simulated address lie. Any other address stays as it is.
void* bytes_at(const void* address);

}  // namespace simulator
