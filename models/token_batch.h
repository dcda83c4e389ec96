// What the batches of language models hold.
#pragma once

#include "core/slice.h"
#include "zerotrain/tokens.h"

namespace zerotrain {

// Places in Batch::inputs and Batch::targets. Without target ids, the model returns the logits of
// the target rows in place of a loss.
constexpr size_t kTokenIds = 0;
constexpr size_t kPositions = 1;
constexpr size_t kTokenKeys = 2;  // for dropout
constexpr size_t kTargetRows = 0;
constexpr size_t kTargetIds = 1;

// Throws InputError for a batch of another kind.
int64_t tokens_of_training_batch(const Batch& batch);
// Training batches, as one.
Batch end_to_end(std::span<const Batch> parts);

// The inputs of some of its tokens, for work that does not look beyond each.
Batch tokens_of(const Batch& batch, Range tokens);

// Continues the sequence in `cache`, which is `position` tokens long, and asks for the logits of
// the next token. `tokens` may be empty.
Batch generation_batch(std::span<const int32_t> tokens, int64_t position,
                       std::shared_ptr<BlockCache> cache);

}  // namespace zerotrain
