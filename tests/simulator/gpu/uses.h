// Who last wrote and read each byte of device and pinned memory. Call all of these under the lock.
#pragma once

#include <utility>

#include "tests/simulator/gpu/vector_clock.h"

namespace simulator {

using Addresses = std::pair<uintptr_t, uintptr_t>;  // the first, and the one after the last

constexpr int kHost = -1;

struct Use {
  Timestamp timestamp;
  const char* name = "";  // must live for ever
  int gpu = kHost;
};

// Records a use. It is a race unless `clock` knows the last write, and for a write every read
// since.
void add_use(Addresses addresses, bool writes, const Use& use, const VectorClock& clock);

// The range around an address in which all bytes have the same history of uses.
Addresses used_alike(uintptr_t address);

void forget_uses(Addresses addresses);

}  // namespace simulator
