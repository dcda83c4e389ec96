// The batches that language models take: sequences end to end, with no padding.
#pragma once

#include "zerotrain/block.h"

namespace zerotrain {

constexpr int32_t kIgnoredLabel = -100;

// As in transformers, `labels` are not shifted: token i is trained to predict label i + 1.
struct Sequence {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
  // Within a step, sequences with the same tokens and the same number get the same dropout masks.
  int64_t number = 0;

  int64_t target_count() const;
};

// For this batch the model returns the summed cross-entropy of the targets, without ever holding
// all logits. The sequences are copied. Their ids must lie in the model's vocabulary.
Batch training_batch(std::span<const Sequence> sequences);

// For this batch the model returns fp32 logits [targets, vocabulary]: a row for each token that has
// a target.
Batch logits_batch(std::span<const Sequence> sequences);

// For this batch the model returns the targets' fp32 log-probabilities [targets], in order. Neither
// forward nor backward holds all logits at once.
Batch log_probability_batch(std::span<const Sequence> sequences);

}  // namespace zerotrain
