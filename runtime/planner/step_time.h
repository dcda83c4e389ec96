// Estimates a step's time, by replaying the block walker's schedule with a price for each piece.
#pragma once

#include "runtime/planner/footprint.h"

namespace zerotrain {

// `settings` must have their passes chosen.
double step_seconds(FootprintEstimator& estimator, const MemorySettings& settings,
                    const pricing::Hardware& hardware);

}  // namespace zerotrain
