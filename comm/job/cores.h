// Dividing a host's cores among its ranks.
#pragma once

#include <vector>

#include "comm/job/job.h"

namespace zerotrain {

struct CoreShare {
  std::vector<int> cores;  // at least one
  bool exclusive = false;  // there are enough for each rank to have its own
};

// Those that the calling thread may run on, socket by socket and core by core.
std::vector<int> usable_cores();

// Ranks that may run on the same cores divide them, and a core's hardware threads stay together. A
// rank that its launcher has bound already keeps what it was given. Collective.
CoreShare share_of_cores(Job& job);

// Binds the calling thread, and the threads that it starts from now on.
void bind_to(const std::vector<int>& cores);

}  // namespace zerotrain
