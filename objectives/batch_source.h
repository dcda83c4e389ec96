#pragma once

#include "data/batching/batch_plan.h"

namespace zerotrain {

// Collective. Returns whether any rank has been asked to stop.
using StopCheck = std::function<bool()>;

// One optimizer step's work. The passes are this rank's, and the counts are over all ranks.
struct StepBatch : StepData {
  int64_t loss_denominator = 0;
  int64_t sample_count = 0;
};

// Where the training loop gets its steps from.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // The step at `position`, which it moves on. A checkpoint keeps the position. Collective.
  virtual StepBatch next(DataPosition& position) = 0;
  // The objective's own metrics of a step, from the metric accumulators after it.
  virtual Metrics metrics_of(const StepBatch& step, std::span<const double> accumulators) const = 0;
};

}  // namespace zerotrain
