// The batches that language models take: sequences end to end, with no padding.
#pragma once

#include "models/block.h"

namespace zerotrain {

// Places in Batch::inputs and Batch::targets. Without target ids, the model returns the logits of
// the target rows in place of a loss.
constexpr size_t kTokenIds = 0;
constexpr size_t kPositions = 1;
constexpr size_t kTargetRows = 0;
constexpr size_t kTargetIds = 1;

constexpr int32_t kIgnoredLabel = -100;

// As in transformers, `labels` are not shifted: token i is trained to predict label i + 1.
struct Sequence {
  std::span<const int32_t> tokens;
  std::span<const int32_t> labels;

  int64_t target_count() const;
};

Batch training_batch(std::span<const Sequence> sequences);

// Continues the sequence in `cache`, which is `position` tokens long, and asks for the logits of
// the next token. `tokens` may be empty.
Batch generation_batch(std::span<const int32_t> tokens, int64_t position,
                       std::shared_ptr<BlockCache> cache);

}  // namespace zerotrain
