// What a run gives up by itself when memory is short, and how one that fits uses the remaining
// memory. GPUs may be shared, so it takes at most half of that headroom unless a flag asks for
// more.
#pragma once

#include "runtime/planner/capacity.h"

namespace zerotrain {

// Unless the config names a dtype, gradients accumulate in fp32 if that fits, and otherwise in the
// compute dtype. A 4-bit base that just misses keeps a part of itself on the host. Updates
// `settings`, and returns their minimal footprint.
Footprint economize(FootprintEstimator& estimator, MemorySettings& settings,
                    const Capacity& capacity);

// Spends the headroom on larger passes, then on larger chunks of the head, and then on keeping up
// to `wanted_live` parameters gathered.
MemorySettings spend_headroom(FootprintEstimator& estimator, MemorySettings minimal,
                              int64_t wanted_live, const Capacity& capacity);

}  // namespace zerotrain
