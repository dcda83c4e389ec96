#include "objectives/dataset_source.h"

#include "models/metric_accumulators.h"

namespace zerotrain {
namespace {

// Each check for a stop request costs a wait for the device and for the other ranks.
constexpr size_t kPassesBetweenStopChecks = 8;

}  // namespace

DatasetSource::DatasetSource(const ObjectiveOptions& objective, BatchPlan batches, int rank)
    : batches_(batches), rank_(rank), objective_(make_objective(objective, batches_.dataset())) {}

StepBatch DatasetSource::next(DataPosition& position) {
  StepBatch step{batches_.distribute(batches_.take(position), rank_,
                                     std::bind_front(&Objective::batch_of, objective_.get()))};
  step.loss_denominator = objective_->loss_denominator(step);
  step.sample_count = objective_->sample_count(step);
  return step;
}

std::optional<Metrics> DatasetSource::evaluate(EngineCore& engine, const StopCheck& stops) {
  double loss = 0;
  std::array<double, kObjectiveAccumulators.end> accumulated{};
  for (DataPosition position; position.epoch == 0;) {
    const StepBatch step = next(position);
    const size_t at_once = stops ? kPassesBetweenStopChecks : step.passes.size();
    for (std::span passes(step.passes); !passes.empty();) {
      if (stops && stops()) return std::nullopt;
      const size_t count = std::min(at_once, passes.size());
      loss += engine.evaluate(passes.first(count));
      std::ranges::transform(accumulated, engine.accumulators(), accumulated.begin(), std::plus());
      passes = passes.subspan(count);
    }
  }
  const SampleSize& total = batches_.dataset().total();
  Metrics metrics = objective_->evaluation_metrics(accumulated, total);
  metrics["loss"] = loss / static_cast<double>(objective_->loss_denominator(total));
  return metrics;
}

}  // namespace zerotrain
