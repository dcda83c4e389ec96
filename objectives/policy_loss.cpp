#include "objectives/policy_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <numeric>

#include "models/forward_context.h"
#include "models/metric_accumulators.h"

namespace zerotrain {
namespace {

constexpr Range kDivergenceAccumulator = {kObjectiveAccumulators.begin,
                                          kObjectiveAccumulators.begin + 1};
constexpr Range kClippedAccumulator = {kDivergenceAccumulator.end, kDivergenceAccumulator.end + 1};

// The columns of the batch's objective input, which has a row for each target.
enum Column : uint8_t { kAdvantage, kWeight, kSampled, kReference, kColumnCount };

// In the only update on a batch the probability ratio is 1, and the loss is the cross-entropy
// weighted by the advantage.
TargetTerms terms_of(const at::Tensor& log_probabilities, const at::Tensor& known,
                     const PolicyOptions& policy, double beta, const ForwardContext& context) {
  const at::Tensor advantages = known.select(1, kAdvantage);
  TargetTerms loss{-advantages, -advantages};
  at::Tensor ratios;
  if (policy.iterations > 1) {
    ratios = (log_probabilities - known.select(1, kSampled)).exp();
    const at::Tensor unclipped = -advantages * ratios;
    const at::Tensor clipped =
        -advantages * ratios.clamp(1 - policy.clip_below, 1 + policy.clip_above);
    const at::Tensor is_clipped = clipped.gt(unclipped);
    loss = {at::where(is_clipped, clipped, unclipped), unclipped.masked_fill(is_clipped, 0)};
    accumulate(context, kClippedAccumulator, is_clipped.sum());
  }
  if (beta > 0) {
    const at::Tensor gaps = known.select(1, kReference) - log_probabilities;
    TargetTerms divergence{gaps.expm1() - gaps, -gaps};
    if (ratios.defined()) divergence = {divergence.terms * ratios, divergence.slopes * ratios};
    accumulate(context, kDivergenceAccumulator, divergence.terms.sum());
    loss = {loss.terms + beta * divergence.terms, loss.slopes + beta * divergence.slopes};
  }
  return {loss.terms * known.select(1, kWeight), loss.slopes * known.select(1, kWeight)};
}

}  // namespace

RewardSpread RewardSpread::of(std::span<const double> rewards) {
  std::vector<double> given;
  std::ranges::remove_copy_if(rewards, std::back_inserter(given),
                              [](double reward) { return std::isnan(reward); });
  if (given.empty()) return {NAN, 0};
  if (std::ranges::count(given, given.front()) == std::ssize(given)) return {given.front(), 0};
  const auto count = static_cast<double>(given.size());
  const double mean = std::accumulate(given.begin(), given.end(), 0.0) / count;
  double squares = 0;
  for (const double reward : given) squares += (reward - mean) * (reward - mean);
  return {mean, std::sqrt(squares / (count - 1))};
}

std::vector<double> advantages_of(std::span<const double> rewards, int64_t group_size,
                                  PolicyOptions::Scaling scaling) {
  using enum PolicyOptions::Scaling;
  constexpr double kLeastDeviation = 1e-4;
  const double of_batch = RewardSpread::of(rewards).deviation;
  std::vector<double> advantages;
  for (int64_t first = 0; first < std::ssize(rewards); first += group_size) {
    const std::span group = rewards.subspan(first, group_size);
    const auto [mean, deviation] = RewardSpread::of(group);
    const double scale =
        scaling == kNone ? 1 : (scaling == kBatch ? of_batch : deviation) + kLeastDeviation;
    for (const double reward : group)
      advantages.push_back(std::isnan(reward) ? 0 : (reward - mean) / scale);
  }
  return advantages;
}

void set_policy_loss(TokenBatch& batch, std::span<const WeighedAnswer* const> answers,
                     const ObjectiveOptions& options) {
  const bool weighs_each =
      options.policy.normalisation == PolicyOptions::Normalisation::kEachAnswer;
  std::vector<float> known;
  for (const WeighedAnswer* answer : answers) {
    for (size_t i = 0; i < answer->ids.size(); ++i) {
      known.insert(known.end(), {static_cast<float>(answer->advantage),
                                 weighs_each ? 1 / static_cast<float>(answer->ids.size()) : 1,
                                 answer->sampled.empty() ? 0 : answer->sampled[i],
                                 answer->reference.empty() ? 0 : answer->reference[i]});
    }
  }
  batch.objective_inputs = {
      at::tensor(at::ArrayRef(known)).view({std::ssize(known) / kColumnCount, kColumnCount})};
  batch.chunk_loss = [policy = options.policy, beta = options.beta](const LogitChunk& chunk,
                                                                    const ForwardContext& context) {
    return loss_of_targets(context.kernels, chunk, [&](const at::Tensor& log_probabilities) {
      return terms_of(log_probabilities, chunk.rows_of(context.batch.objective_inputs.front()),
                      policy, beta, context);
    });
  };
}

Metrics policy_metrics(std::span<const double> accumulators, int64_t tokens,
                       const ObjectiveOptions& options) {
  const auto count = static_cast<double>(std::max<int64_t>(tokens, 1));
  Metrics metrics;
  if (options.beta > 0) metrics["kl"] = accumulators[kDivergenceAccumulator.begin] / count;
  if (options.policy.iterations > 1)
    metrics["clip_ratio"] = accumulators[kClippedAccumulator.begin] / count;
  return metrics;
}

}  // namespace zerotrain
