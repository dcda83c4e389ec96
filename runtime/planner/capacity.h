#pragma once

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

}  // namespace zerotrain
