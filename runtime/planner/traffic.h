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

struct StepShape {
  int64_t passes = 1;
  int64_t tokens = 0;  // of one data-parallel rank
};

// `model` is one tensor-parallel rank's part.
Traffic traffic_of(const Model& model, const Workload& workload, const MemorySettings& settings,
                   StepShape step);

}  // namespace zerotrain
