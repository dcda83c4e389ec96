#pragma once

#include "core/slice.h"
#include "kernels/attention/sequence_layout.h"
#include "kernels/chunk_losses.h"
#include "zerotrain/tokens.h"

namespace zerotrain {

struct ForwardContext;

// What zerotrain's own objectives may ask of a language model, beyond what users' batches can.
struct BatchDetails {
  SequenceLayout sequences;
  double temperature = 1;         // divides the logits
  bool without_adapters = false;  // the model is its base; for inference only
  // The model returns what its last layer gives for each target's row, and does not run its head.
  bool skips_head = false;
  // Replaces the cross-entropy, in the head's single pass over the logits.
  std::function<at::Tensor(const LogitChunk& chunk, const ForwardContext& context)> chunk_loss;
};

// A language model's batch, with named fields. The engine carries it as a plain Batch, whose
// tensors it moves to the device without knowing what they are.
struct TokenBatch : BatchDetails {
  // `groups` are the sizes of runs of the sequences. What a sequence has in common with the first
  // of its group, before its own first target, is in the batch only once. That rules out dropout.
  static TokenBatch of(std::span<const Sequence> sequences, std::span<const int64_t> groups = {});
  // `batch` must have come from `as_batch`.
  static TokenBatch from(const Batch& batch);
  Batch as_batch() const;

  // The inputs of some of the tokens, for work that treats each token alone.
  TokenBatch slice(Range tokens) const;

  // The inputs are int64 [tokens]. Generation has no dropout keys.
  at::Tensor ids;
  at::Tensor positions;
  at::Tensor dropout_keys;
  // The targets are int64 [targets]: the tokens that predict a target, and what each should
  // predict. Without `target_ids`, the model returns those tokens' logits in place of a loss.
  at::Tensor target_rows;
  at::Tensor target_ids;

  uint64_t dropout_key = 0;           // stands for all of the sequences together
  std::shared_ptr<BlockCache> cache;  // in generation only

  // Replaces the cross-entropy, and may read `objective_inputs`.
  decltype(Batch::objective) objective;
  Tensors objective_inputs;
};

// Throws InputError unless `training_batch` made the batch.
int64_t tokens_of_training_batch(const Batch& batch);
// Joins batches that `training_batch` made into one.
Batch end_to_end(std::span<const Batch> parts);

}  // namespace zerotrain
