// Objectives that prefer one answer to another.
#pragma once

#include <array>

#include "zerotrain/tokens.h"

namespace zerotrain {

enum class Objective : uint8_t { kSft, kDpo, kIpo, kSimpo };

struct Preference {
  Objective objective = Objective::kDpo;
  double beta = 0.1;
  double margin = 0;  // SimPO's gamma

  bool needs_reference() const { return objective != Objective::kSimpo; }
};

// The log-probabilities of the chosen answer and of the rejected one.
using PairScores = std::array<double, 2>;

// In both of these, each chosen sequence is followed by its rejected one.

// The model returns their scores, in fp64 [pairs, 2].
Batch scoring_batch(std::span<const Sequence> sequences);
// The model returns the sum of the pairs' losses, given the reference's scores.
Batch preference_batch(std::span<const Sequence> sequences, std::span<const PairScores> reference,
                       const Preference& preference);

// From the tallies' sums over the ranks.
std::map<std::string, double> read_rewards(std::span<const double> tallies, int64_t pairs);

}  // namespace zerotrain
