// The mathematics of GRPO. It follows TRL's.
#pragma once

#include "models/token_batch.h"
#include "objectives/objective_options.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The mean and the unbiased standard deviation of the rewards that are not NaN.
struct RewardSpread {
  static RewardSpread of(std::span<const double> rewards);

  double mean = 0;
  double deviation = 0;  // exactly 0 if they are all equal
};

// `rewards` has `group_size` answers for each prompt. A NaN gets no advantage.
std::vector<double> advantages_of(std::span<const double> rewards, int64_t group_size,
                                  PolicyOptions::Scaling scaling);

// What the loss needs to know of an answer.
struct WeighedAnswer {
  std::vector<int32_t> ids;
  double advantage = 0;
  // The log-probabilities of its tokens when it was sampled, and under the reference. Each is empty
  // unless the options need it.
  std::vector<float> sampled;
  std::vector<float> reference;
};

// Gives the batch the clipped policy loss. `answers` are those of its sequences.
void set_policy_loss(TokenBatch& batch, std::span<const WeighedAnswer* const> answers,
                     const ObjectiveOptions& options);

// "kl" and "clip_ratio", where they apply. `tokens` counts those of the answers that are not
// masked.
Metrics policy_metrics(std::span<const double> accumulators, int64_t tokens,
                       const ObjectiveOptions& options);

}  // namespace zerotrain
