// How a run that fits uses the remaining memory. GPUs may be shared, so it takes at most half of
// that headroom unless a flag asks for more.
#pragma once

#include "runtime/planner/capacity.h"

namespace zerotrain {

// Spends the headroom on larger passes, then on larger chunks of the head, and then on keeping up
// to `wanted_live` parameters gathered.
MemorySettings spend_headroom(FootprintEstimator& estimator, MemorySettings minimal,
                              int64_t wanted_live, const Capacity& capacity);

}  // namespace zerotrain
