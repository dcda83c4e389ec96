#include "objectives/dataset_source.h"

#include "device/timeline.h"
#include "models/metric_accumulators.h"
#include "objectives/answer_passes.h"

namespace zerotrain {
namespace {

// Each check for a stop request costs a wait for the device and for the other ranks.
constexpr size_t kPassesBetweenStopChecks = 8;

}  // namespace

DatasetSource::DatasetSource(const ObjectiveOptions& objective, BatchPlan batches, int rank,
                             Teacher* teacher, std::optional<Rollouts> rollouts)
    : batches_(batches),
      rank_(rank),
      objective_(make_objective(objective, batches_.dataset(), teacher)),
      rollouts_(std::move(rollouts)) {}

StepBatch DatasetSource::on_own_answers(std::span<const int64_t> prompts) const {
  const double start = seconds_now();
  const std::vector<AnsweredPrompt> answered =
      rollouts_.value().answer(batches_.dataset(), prompts);
  StepBatch step = describe_answers(answered, /*with_lines=*/rollouts_->is_on_first_rank());
  step.metrics["generation_s"] = step.model_seconds = seconds_now() - start;
  std::vector<AnswerTokens> answers;
  for (const AnsweredPrompt& prompt : answered) {
    for (const AnsweredPrompt::Answer& answer : prompt.answers)
      answers.push_back({prompt.ids, answer.ids});
  }
  step.passes = passes_of_answers(
      answers, batches_, rank_, /*shares_prompts=*/false,
      [&](const AnswerTile& tile) { return objective_->batch_of(tile.answers, tile.sequences); });
  return step;
}

StepBatch DatasetSource::next(DataPosition& position) {
  const std::vector<int64_t> samples = batches_.take(position);
  StepBatch step =
      rollouts_ ? on_own_answers(samples)
                : StepBatch{batches_.distribute(
                      samples, rank_, std::bind_front(&Objective::batch_of, objective_.get()))};
  step.complete = objective_->pass_completion();
  step.loss_denominator = objective_->loss_denominator(step);
  step.sample_count = objective_->sample_count(step);
  return step;
}

std::optional<Metrics> DatasetSource::evaluate(EngineCore& engine, const StopCheck& stops) {
  double loss = 0;
  SampleSize total;
  std::array<double, kObjectiveAccumulators.end> accumulated{};
  for (DataPosition position; position.epoch == 0;) {
    const StepBatch step = next(position);
    total += step;
    const size_t at_once = stops ? kPassesBetweenStopChecks : step.passes.size();
    for (std::span passes(step.passes); !passes.empty();) {
      if (stops && stops()) return std::nullopt;
      const size_t count = std::min(at_once, passes.size());
      loss += engine.evaluate(passes.first(count), step.complete);
      std::ranges::transform(accumulated, engine.accumulators(), accumulated.begin(), std::plus());
      passes = passes.subspan(count);
    }
  }
  Metrics metrics = objective_->evaluation_metrics(accumulated, total);
  metrics["loss"] = loss / static_cast<double>(objective_->loss_denominator(total));
  return metrics;
}

}  // namespace zerotrain
