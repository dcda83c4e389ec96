// The batches that language models take: sequences end to end, with no padding.
#pragma once

#include "zerotrain/block.h"

namespace zerotrain {

constexpr int32_t kIgnoredLabel = -100;

// As in transformers, `labels` are not shifted: token i is trained to predict label i + 1.
struct Sequence {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;
  // In one step, dropout treats sequences alike that have the same tokens and the same number.
  int64_t number = 0;

  int64_t target_count() const;
};

// The model returns the summed cross-entropy of the targets, without ever holding all logits. The
// sequences are copied. Their ids must lie in the model's vocabulary.
Batch training_batch(std::span<const Sequence> sequences);

// The model returns fp32 logits [targets, vocabulary] instead: a row for each token that has a
// target.
Batch logits_batch(std::span<const Sequence> sequences);

// Or fp32 log-probabilities [targets], one for each target in their order. Neither they nor their
// gradients need whole logits.
Batch log_probability_batch(std::span<const Sequence> sequences);

}  // namespace zerotrain
