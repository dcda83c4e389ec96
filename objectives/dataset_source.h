#pragma once

#include "engine/engine_core.h"
#include "objectives/batch_source.h"
#include "objectives/objective.h"

namespace zerotrain {

// Serves the batches of a fixed dataset under an objective. The dataset must outlive it.
class DatasetSource final : public BatchSource {
 public:
  // `rank` is this rank's place in MeshPosition::samples.
  DatasetSource(const ObjectiveOptions& objective, BatchPlan batches, int rank);

  StepBatch next(DataPosition& position) override;
  Metrics metrics_of(const StepBatch& step, std::span<const double> accumulators) const override {
    return objective_->step_metrics(accumulators, step);
  }

  // Returns the "loss" over one epoch and the objective's own metrics, or nothing if `stops` ends
  // the evaluation early. Collective.
  std::optional<Metrics> evaluate(EngineCore& engine, const StopCheck& stops = nullptr);

  const BatchPlan& batches() const { return batches_; }
  Objective& objective() { return *objective_; }

 private:
  BatchPlan batches_;
  int rank_;
  std::unique_ptr<Objective> objective_;
};

}  // namespace zerotrain
