// Device memory and pinned memory. The address that a program gets is only a name: the host cannot
// touch a device's, nor a pinned one that a card may be using. The bytes lie at a fixed distance.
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
  // Under --no-values, a large one holds nothing. Work that touches it is skipped, and gives zeros.
  bool hollow = false;
};

// Null if there is no room. `gpu` may be kPinned.
void* allocate(int gpu, size_t bytes);
void release(const Allocation& allocation);

// Whether this is, or once was, a name. It takes no lock.
bool is_name(const void* address);
// Null for the host's own memory, and for what has been released.
const Allocation* allocation_at(const void* address);
// Where the bytes of a name lie. Any other address stays as it is.
void* bytes_at(const void* address);

}  // namespace simulator
