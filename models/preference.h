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

// An answer's score is the sum over its sequences. In both of these, the sequences of each chosen
// answer are followed by those of the rejected one, and `targets` says how many targets each answer
// has.

// The model returns their scores, in fp64 [pairs, 2].
Batch scoring_batch(std::span<const Sequence> sequences, std::span<const int64_t> targets);
// The model returns the sum of the pairs' losses, given the reference's scores.
Batch preference_batch(std::span<const Sequence> sequences, std::span<const int64_t> targets,
                       std::span<const PairScores> reference, const Preference& preference);

// From the tallies' sums over the ranks.
std::map<std::string, double> read_rewards(std::span<const double> tallies, int64_t pairs);

}  // namespace zerotrain
