// What a run that fits does with the rest of the memory. Cards are shared, so it takes at most half
// of that unasked.
#pragma once

#include "runtime/planner/capacity.h"

namespace zerotrain {

// With larger passes, then larger chunks of the head, and then with as many of the `wanted_live`
// weights gathered as there is room for.
MemorySettings spend_headroom(FootprintEstimator& estimator, MemorySettings lean,
                              int64_t wanted_live, const Capacity& capacity);

}  // namespace zerotrain
