// What a language model's blocks count in a step, for the metrics.
#pragma once

#include "models/architecture.h"
#include "zerotrain/block.h"

namespace zerotrain {

// Places in BlockContext::tallies.
constexpr Range kLikeliestTally = {0, 1};  // the targets that were, but only in evaluation
constexpr Range kRewardTallies = {1, 4};   // of the chosen, of the rejected, and the pairs in order
constexpr Range kBalancingTally = {4, 5};
// The tokens that chose each of a layer's experts.
Range load_tallies(const ExpertsSpec& experts, int64_t layer);

int64_t tally_count(const Architecture& model);

// A forward that is run again does not count again.
void add_to_tallies(const BlockContext& context, Range places, const at::Tensor& values);

// From their sums over the ranks; none without experts.
std::map<std::string, double> read_experts_tallies(const Architecture& model,
                                                   std::span<const double> tallies,
                                                   int64_t targets);

}  // namespace zerotrain
