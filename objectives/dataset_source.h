#pragma once

#include "objectives/batch_source.h"
#include "objectives/objective.h"
#include "objectives/rollouts.h"

namespace zerotrain {

// Serves the batches of a dataset under an objective. The dataset must outlive it.
class DatasetSource final : public BatchSource {
 public:
  // `rank` is this rank's place in MeshPosition::samples. With `rollouts` the dataset has prompts,
  // and the samples are the model's own answers to them.
  DatasetSource(const ObjectiveOptions& objective, BatchPlan batches, int rank,
                Teacher* teacher = nullptr, std::optional<Rollouts> rollouts = std::nullopt);

  StepBatch next(DataPosition& position) override;
  Metrics metrics_of(const StepBatch& step, std::span<const double> accumulators) const override {
    return objective_->step_metrics(accumulators, step);
  }
  // The metrics include the "loss".
  std::optional<Metrics> evaluate(EngineCore& engine, const StopCheck& stops) override;

  const BatchPlan& batches() const { return batches_; }
  Objective& objective() { return *objective_; }

 private:
  StepBatch on_own_answers(std::span<const int64_t> prompts) const;

  BatchPlan batches_;
  int rank_;
  std::unique_ptr<Objective> objective_;
  std::optional<Rollouts> rollouts_;
};

}  // namespace zerotrain
