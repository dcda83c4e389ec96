// Finds the fastest way to lay a run out within some memory.
#pragma once

#include "runtime/planner/capacity.h"

namespace zerotrain {

// Settings that fit.
struct Candidate {
  MemorySettings settings;  // with the passes that the run would choose
  Footprint footprint;      // the least that the run needs
  double seconds = 0;       // of a step
};

struct SearchLimits {
  Capacity capacity;
  Capacity with_margin;            // a candidate's least footprint must fit in this
  std::optional<Memory> farthest;  // if set, exactly this is the farthest memory that state goes to
  bool keeps_grid = false;
  double seconds = std::numeric_limits<double>::infinity();  // a candidate must be faster
};

// Varies the stage, the shard size, the grid, offload, recomputation and the micro-batch of
// `start`. Every candidate trains the same model on the same batches. Of those that are about
// equally fast, the one with the fewest changes wins.
std::optional<Candidate> fastest_layout(FootprintEstimator& estimator, const MemorySettings& start,
                                        const SearchLimits& limits);

}  // namespace zerotrain
