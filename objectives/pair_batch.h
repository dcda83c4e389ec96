// Batches of pairs. An answer's score is its log-probability, summed over its sequences.
#pragma once

#include "data/dataset.h"

namespace zerotrain {

// The scores of a pair's chosen answer and of its rejected one.
using PairScores = std::array<double, 2>;

// For this batch the model returns the pairs' scores, in fp64 [pairs, 2]. Its first objective input
// counts the targets of each answer.
TokenBatch pair_batch(const Dataset& dataset, std::span<const int64_t> pairs,
                      std::span<const Sequence> sequences, bool shares_prefixes);

// Computes the pairs' scores from the log-probabilities of a `pair_batch`'s targets.
at::Tensor pair_scores(const at::Tensor& log_probabilities, const TokenBatch& batch);

}  // namespace zerotrain
