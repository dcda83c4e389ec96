#pragma once

#include <array>

#include "runtime/planner/footprint.h"

namespace zerotrain {

// Lower bounds on the time and the memory of a step, for one grid and one level of recomputation.
// They need no layout, so a search can afford them for every stage and offload.
class StepBounds {
 public:
  StepBounds(FootprintEstimator& estimator, const MemorySettings& computation);

  // `settings` may differ from the computation only in where the state lies.
  double seconds(const MemorySettings& settings) const;
  int64_t device_bytes(const MemorySettings& settings) const;

 private:
  // A rank's unsharded weights: either its experts under expert parallelism, or all the others.
  struct Weights {
    int64_t bytes = 0;
    int64_t trained = 0;  // elements
  };

  const Workload& workload_;
  std::array<Weights, 2> weights_;  // by whether they are such experts
  double block_seconds_ = 0;
  int64_t activation_bytes_ = 0;
};

}  // namespace zerotrain
