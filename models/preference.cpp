#include "models/preference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/segment_reduce.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>

#include "models/tallies.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

// Further places in Batch::targets.
constexpr size_t kTargetCounts = kTargetIds + 1;
constexpr size_t kReferenceScores = kTargetIds + 2;

// In fp64, since what counts is the small difference of long sums.
at::Tensor scores_of(const at::Tensor& log_probabilities, const BlockContext& context) {
  const at::Tensor wide = log_probabilities.to(at::kDouble);
  if (wide.numel() == 0) return wide.view({0, 2});
  return at::segment_reduce(wide, "sum", context.batch.targets[kTargetCounts], {}, {}, 0,
                            /*unsafe=*/true)
      .view({-1, 2});
}

at::Tensor margins_of(const at::Tensor& rewards) {
  return rewards.select(1, 0) - rewards.select(1, 1);
}

at::Tensor summed_loss(const Preference& preference, const at::Tensor& log_probabilities,
                       const BlockContext& context) {
  const auto& [objective, beta, margin] = preference;
  const Tensors& targets = context.batch.targets;
  const at::Tensor gains = scores_of(log_probabilities, context) - targets[kReferenceScores];
  const at::Tensor gains_a_token = gains / targets[kTargetCounts].view_as(gains).clamp_min(1);
  const at::Tensor rewards = beta * (objective == Objective::kSimpo ? gains_a_token : gains);
  const at::Tensor margins = margins_of(rewards);
  add_to_tallies(context, kRewardTallies, at::cat({rewards, margins.gt(0).unsqueeze(1)}, 1).sum(0));
  const at::Tensor losses = objective == Objective::kIpo
                                ? (margins_of(gains_a_token) - 1 / (2 * beta)).square()
                                : at::softplus(margin - margins);
  return losses.sum().to(at::kFloat);
}

}  // namespace

Batch scoring_batch(std::span<const Sequence> sequences, std::span<const int64_t> targets) {
  Batch batch = training_batch(sequences);
  batch.targets.push_back(at::tensor(at::ArrayRef(targets.data(), targets.size())));
  batch.objective = scores_of;
  return batch;
}

Batch preference_batch(std::span<const Sequence> sequences, std::span<const int64_t> targets,
                       std::span<const PairScores> reference, const Preference& preference) {
  std::vector<double> scores;
  for (const PairScores& pair : reference) scores.insert(scores.end(), pair.begin(), pair.end());
  Batch batch = scoring_batch(sequences, targets);
  batch.targets.push_back(at::tensor(at::ArrayRef(scores)).view({std::ssize(reference), 2}));
  batch.objective = std::bind_front(summed_loss, preference);
  return batch;
}

std::map<std::string, double> read_rewards(std::span<const double> tallies, int64_t pairs) {
  const auto mean = [&](int64_t place) {
    return tallies[kRewardTallies.begin + place] / static_cast<double>(pairs);
  };
  return {{"chosen_reward", mean(0)},
          {"rejected_reward", mean(1)},
          {"reward_margin", mean(0) - mean(1)},
          {"reward_accuracy", mean(2)}};
}

}  // namespace zerotrain
