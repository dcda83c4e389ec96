#include "objectives/preference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>

#include "models/metric_accumulators.h"

namespace zerotrain {
namespace {

at::Tensor margins_of(const at::Tensor& rewards) {
  return rewards.select(1, 0) - rewards.select(1, 1);
}

// This also adds three metrics to the accumulators: the chosen rewards, the rejected rewards, and
// the number of pairs whose chosen answer has the higher reward.
at::Tensor summed_loss(const ObjectiveOptions& options, const at::Tensor& log_probabilities,
                       const BlockContext& context) {
  const ObjectiveKind kind = options.kind;
  const double beta = options.beta;
  const TokenBatch batch = TokenBatch::from(context.batch);
  const at::Tensor& target_counts = batch.objective_inputs.front();
  const at::Tensor& reference_scores = batch.objective_inputs.back();
  const at::Tensor log_ratios = pair_scores(log_probabilities, batch) - reference_scores;
  const at::Tensor per_token = log_ratios / target_counts.view_as(log_ratios).clamp_min(1);
  const at::Tensor rewards = beta * (kind == ObjectiveKind::kSimpo ? per_token : log_ratios);
  const at::Tensor margins = margins_of(rewards);
  accumulate(*context.engine, kObjectiveAccumulators,
             at::cat({rewards, margins.gt(0).unsqueeze(1)}, 1).sum(0));
  const at::Tensor losses =
      kind == ObjectiveKind::kIpo       ? (margins_of(per_token) - 1 / (2 * beta)).square()
      : kind == ObjectiveKind::kApoZero ? 1 - margins_of(rewards.sigmoid())
                                        : at::softplus(options.margin - margins);
  return losses.sum().to(at::kFloat);
}

}  // namespace

Preference::Preference(const ObjectiveOptions& options, const Dataset& dataset)
    : options_(options), dataset_(dataset) {
  if (options.traits().takes_reference) reference_.emplace(dataset);
}

Batch Preference::batch_of(std::span<const int64_t> pairs,
                           std::span<const Sequence> sequences) const {
  std::vector<double> scores;
  for (const int64_t pair : pairs)
    std::ranges::copy(reference_ ? reference_->of(pair) : PairScores{}, std::back_inserter(scores));
  TokenBatch batch = pair_batch(dataset_, pairs, sequences, options_.shares_prefixes);
  batch.objective_inputs.push_back(at::tensor(at::ArrayRef(scores)).view({std::ssize(pairs), 2}));
  batch.objective = std::bind_front(summed_loss, options_);
  return batch.as_batch();
}

Metrics Preference::step_metrics(std::span<const double> accumulators,
                                 const SampleSize& size) const {
  const auto mean = [&](int64_t place) {
    return accumulators[kObjectiveAccumulators.begin + place] / static_cast<double>(size.pairs);
  };
  return {{"chosen_reward", mean(0)},
          {"rejected_reward", mean(1)},
          {"reward_margin", mean(0) - mean(1)},
          {"reward_accuracy", mean(2)}};
}

}  // namespace zerotrain
