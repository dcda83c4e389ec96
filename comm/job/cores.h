// Dividing a host's cores among its ranks.
#pragma once

#include <vector>

#include "comm/job/job.h"

namespace zerotrain {

struct CoreShare {
  std::vector<int> cores;  // at least one
  bool exclusive = false;  // there are enough cores for each rank to have its own
};

// The cores that the calling thread may run on, sorted by socket and then by physical core.
std::vector<int> usable_cores();

// Ranks that may run on the same cores divide them, and a core's hardware threads stay together. A
// rank that its launcher has bound already keeps what it was given. Collective.
CoreShare share_of_cores(Job& job);

// Binds the calling thread to `cores`, along with any thread that it starts later.
void bind_to(const std::vector<int>& cores);

}  // namespace zerotrain
