#pragma once

#include "core/json.h"
#include "data/batching/batch_plan.h"
#include "engine/engine_core.h"

namespace zerotrain {

// Collective. Returns whether any rank has been asked to stop.
using StopCheck = std::function<bool()>;

// One optimizer step's work. The passes are this rank's, and the counts are over all ranks.
struct StepBatch : StepData {
  int64_t loss_denominator = 0;
  int64_t sample_count = 0;
  PassCompletion complete;  // may be null
  // The remaining fields are for a source that runs a model to make the batch.
  Metrics metrics;
  double model_seconds = 0;
  std::vector<Json> completions;  // the lines of completions.jsonl; only on rank 0
};

// Where the training loop gets its steps from.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Returns the step at `position`, and advances `position`, which checkpoints keep. Collective.
  virtual StepBatch next(DataPosition& position) = 0;
  // Returns the objective's own metrics for a step, from the metric accumulators after that step.
  virtual Metrics metrics_of(const StepBatch& step, std::span<const double> accumulators) const = 0;

  // Returns the objective's metrics over one epoch, or nothing if `stops` ends the evaluation
  // early. Collective.
  virtual std::optional<Metrics> evaluate(EngineCore& engine, const StopCheck& stops) = 0;

  // What a checkpoint must keep for the source to go on as it would have; empty if nothing.
  virtual std::string state() const { return {}; }
};

}  // namespace zerotrain
