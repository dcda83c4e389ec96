// Estimates a step's time, by replaying the block walker's schedule with a price for each piece.
#pragma once

#include "runtime/planner/footprint.h"

namespace zerotrain {

// `settings` must have their passes chosen.
double step_seconds(FootprintEstimator& estimator, const MemorySettings& settings,
                    const pricing::Hardware& hardware);

// The time of the blocks alone, in tiles of ample size. No stage and no offload is faster, and it
// takes no layout to work out.
double least_step_seconds(FootprintEstimator& estimator, MemorySettings settings);

}  // namespace zerotrain
