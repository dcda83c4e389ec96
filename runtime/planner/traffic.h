// What a step sends, worked out from the layout.
#pragma once

#include "runtime/planner/footprint.h"

namespace zerotrain {

// In bytes. The first two are of all ranks together, with collectives that go round a ring.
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
