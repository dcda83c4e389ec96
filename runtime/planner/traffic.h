// Estimates a step's communication volume from the layout.
#pragma once

#include "runtime/planner/footprint.h"

namespace zerotrain {

// A step's traffic in bytes. `within_hosts` and `between_hosts` are totals over all ranks, and
// assume ring collectives.
struct Traffic {
  int64_t within_hosts = 0;
  int64_t between_hosts = 0;
  int64_t to_and_from_host = 0;  // of one rank's device
};

// `settings` must have their passes chosen.
Traffic traffic_of(FootprintEstimator& estimator, const MemorySettings& settings);

}  // namespace zerotrain
