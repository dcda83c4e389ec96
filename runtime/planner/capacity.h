#pragma once

#include <numeric>

#include "runtime/planner/footprint.h"

namespace zerotrain {

// The memory that a run may use. An unknown amount sets no limit.
struct Capacity {
  std::optional<int64_t> device;  // for each rank
  std::optional<int64_t> host;

  bool holds(const Footprint& footprint) const {
    return footprint.device_bytes <= device.value_or(INT64_MAX) &&
           footprint.host_bytes <= host.value_or(INT64_MAX);
  }
};

// The largest size up to `most` that fits, and at least `least`. `most` is tried first, since a
// pass that holds a whole step needs no accumulation buffers, and may fit where a smaller one does
// not.
inline int64_t largest_that_fits(int64_t least, int64_t most,
                                 const std::function<bool(int64_t)>& fits) {
  if (most <= least || fits(most)) return std::max(least, most);
  while (most - least > 1) {
    const int64_t middle = std::midpoint(least, most);
    (fits(middle) ? least : most) = middle;
  }
  return least;
}

}  // namespace zerotrain
