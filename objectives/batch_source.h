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

  // Returns the step at `position`, and advances `position`, which checkpoints keep. Collective.
  virtual StepBatch next(DataPosition& position) = 0;
  // Returns the objective's own metrics for a step, from the metric accumulators after that step.
  virtual Metrics metrics_of(const StepBatch& step, std::span<const double> accumulators) const = 0;
};

}  // namespace zerotrain
