#include "models/token_batch.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "core/error.h"
#include "core/random.h"

namespace zerotrain {
namespace {

constexpr size_t kInputs = 3;
constexpr size_t kTargets = 2;  // the objective's inputs follow these in Batch::targets

KeyedRandom random_of(const Sequence& sequence) {
  KeyedRandom random(sequence.number);
  for (const int32_t token : sequence.tokens) random = random.with(token);
  return random;
}

at::Tensor tensor_of(const std::vector<int64_t>& values) {
  return at::tensor(at::ArrayRef<int64_t>(values));
}

}  // namespace

int64_t Sequence::target_count() const {
  if (labels.empty()) return 0;
  return std::ranges::count_if(labels.subspan(1),
                               [](int32_t label) { return label != kIgnoredLabel; });
}

TokenBatch TokenBatch::of(std::span<const Sequence> sequences) {
  TokenBatch batch;
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> keys;
  std::vector<int64_t> target_rows;
  std::vector<int64_t> target_ids;
  for (const Sequence& sequence : sequences) {
    if (sequence.tokens.empty()) continue;
    batch.sequences.add(std::ssize(sequence.tokens), std::ssize(sequence.tokens));
    const KeyedRandom random = random_of(sequence);
    batch.dropout_key = random.bits(batch.dropout_key);
    for (size_t i = 0; i < sequence.tokens.size(); ++i) {
      if (i + 1 < sequence.labels.size() && sequence.labels[i + 1] != kIgnoredLabel) {
        target_rows.push_back(std::ssize(ids));
        target_ids.push_back(sequence.labels[i + 1]);
      }
      ids.push_back(sequence.tokens[i]);
      positions.push_back(static_cast<int64_t>(i));
      keys.push_back(static_cast<uint32_t>(random.bits(i)));
    }
  }
  batch.ids = tensor_of(ids);
  batch.positions = tensor_of(positions);
  batch.dropout_keys = tensor_of(keys);
  batch.target_rows = tensor_of(target_rows);
  batch.target_ids = tensor_of(target_ids);
  return batch;
}

TokenBatch TokenBatch::from(const Batch& batch) {
  if (batch.inputs.size() != kInputs || batch.targets.size() < kTargets)
    throw InputError("a language model takes only the batches of <zerotrain/tokens.h>");
  TokenBatch typed{.ids = batch.inputs[0],
                   .positions = batch.inputs[1],
                   .dropout_keys = batch.inputs[2],
                   .target_rows = batch.targets[0],
                   .target_ids = batch.targets[1]};
  typed.sequences = SequenceLayout::of(batch.sequence_lengths);
  typed.dropout_key = batch.key;
  typed.cache = batch.cache;
  typed.objective = batch.objective;
  typed.objective_inputs.assign(batch.targets.begin() + kTargets, batch.targets.end());
  return typed;
}

Batch TokenBatch::as_batch() const {
  Batch batch;
  batch.inputs = {ids, positions, dropout_keys};
  batch.targets = {target_rows, target_ids};
  std::ranges::copy(objective_inputs, std::back_inserter(batch.targets));
  batch.sequence_lengths = sequences.query_lengths();
  batch.cache = cache;
  batch.key = dropout_key;
  batch.objective = objective;
  return batch;
}

TokenBatch TokenBatch::slice(Range tokens) const {
  TokenBatch part;
  for (const auto field : {&TokenBatch::ids, &TokenBatch::positions, &TokenBatch::dropout_keys}) {
    if (const at::Tensor& all = this->*field; all.defined())
      part.*field = all.narrow(0, tokens.begin, tokens.size());
  }
  part.dropout_key = dropout_key;
  return part;
}

Batch training_batch(std::span<const Sequence> sequences) {
  return TokenBatch::of(sequences).as_batch();
}

Batch logits_batch(std::span<const Sequence> sequences) {
  TokenBatch batch = TokenBatch::of(sequences);
  batch.target_ids.reset();
  return batch.as_batch();
}

Batch log_probability_batch(std::span<const Sequence> sequences) {
  TokenBatch batch = TokenBatch::of(sequences);
  batch.objective = [](const at::Tensor& log_probabilities, const BlockContext& /*context*/) {
    return log_probabilities;
  };
  return batch.as_batch();
}

int64_t tokens_of_training_batch(const Batch& batch) {
  if (batch.inputs.size() != kInputs || batch.targets.size() != kTargets ||
      !TokenBatch::from(batch).target_ids.defined() || batch.objective)
    throw InputError("a language model gives its loss only for the batches of training_batch");
  return TokenBatch::from(batch).ids.size(0);
}

Batch end_to_end(std::span<const Batch> parts) {
  if (parts.size() == 1) return parts[0];
  TokenBatch joined;
  std::vector<TokenBatch> typed = {TokenBatch::of({})};  // so that there is something to join
  for (const Batch& batch : parts) {
    TokenBatch& part = typed.emplace_back(TokenBatch::from(batch));
    part.target_rows = part.target_rows.add(joined.sequences.query_offsets.back());
    for (const int64_t length : batch.sequence_lengths) joined.sequences.add(length, length);
    joined.dropout_key = KeyedRandom(joined.dropout_key).bits(part.dropout_key);
  }
  for (const auto field : {&TokenBatch::ids, &TokenBatch::positions, &TokenBatch::dropout_keys,
                           &TokenBatch::target_rows, &TokenBatch::target_ids}) {
    Tensors tensors;
    for (const TokenBatch& part : typed) tensors.push_back((part.*field).cpu());
    joined.*field = at::cat(tensors);
  }
  return joined.as_batch();
}

}  // namespace zerotrain
