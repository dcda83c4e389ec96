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

// A shared token may predict only the first sequence's target, so that each row has one.
int64_t shared_length(const Sequence& first, const Sequence& sequence) {
  const auto common =
      std::ranges::mismatch(sequence.tokens, first.tokens).in1 - sequence.tokens.begin();
  const auto is_target = [](int32_t label) { return label != kIgnoredLabel; };
  const auto later = sequence.labels.subspan(std::min<size_t>(sequence.labels.size(), 1));
  return std::min({common, std::ranges::find_if(later, is_target) - later.begin(),
                   std::ssize(sequence.tokens) - 1});
}

}  // namespace

int64_t Sequence::target_count() const {
  if (labels.empty()) return 0;
  return std::ranges::count_if(labels.subspan(1),
                               [](int32_t label) { return label != kIgnoredLabel; });
}

TokenBatch TokenBatch::of(std::span<const Sequence> sequences, std::span<const int64_t> groups) {
  TokenBatch batch;
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> keys;
  std::vector<int64_t> target_rows;
  std::vector<int64_t> target_ids;
  const Sequence* first = nullptr;  // of the group
  int64_t first_row = 0;
  int64_t followers = 0;
  auto group = groups.begin();
  for (const Sequence& sequence : sequences) {
    const bool follows = followers-- > 0;
    if (!follows) {
      std::tie(first, first_row) = std::pair(&sequence, std::ssize(ids));
      followers = group != groups.end() ? *group++ - 1 : 0;
    }
    if (sequence.tokens.empty()) continue;
    const int64_t shared = follows ? shared_length(*first, sequence) : 0;
    batch.sequences.add_after({first_row, first_row + shared},
                              std::ssize(sequence.tokens) - shared);
    const KeyedRandom random = random_of(sequence);
    batch.dropout_key = random.bits(batch.dropout_key);
    for (size_t i = shared; i < sequence.tokens.size(); ++i) {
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
  TokenBatch typed{
      batch.details ? *batch.details : BatchDetails{SequenceLayout::of(batch.sequence_lengths)},
      batch.inputs[0],
      batch.inputs[1],
      batch.inputs[2],
      batch.targets[0],
      batch.targets[1]};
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
  batch.details = std::make_shared<BatchDetails>(*this);
  return batch;
}

TokenBatch TokenBatch::slice(Range tokens) const {
  TokenBatch part;
  for (const auto field : {&TokenBatch::ids, &TokenBatch::positions, &TokenBatch::dropout_keys}) {
    if (const at::Tensor& all = this->*field; all.defined())
      part.*field = all.narrow(0, tokens.begin, tokens.size());
  }
  part.dropout_key = dropout_key;
  part.without_adapters = without_adapters;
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
