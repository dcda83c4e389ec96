#include "models/token_batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "core/error.h"
#include "core/random.h"

namespace zerotrain {
namespace {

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

Batch training_batch(std::span<const Sequence> sequences) {
  Batch batch;
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> keys;
  std::vector<int64_t> target_rows;
  std::vector<int64_t> target_ids;
  for (const Sequence& sequence : sequences) {
    if (sequence.tokens.empty()) continue;
    batch.sequence_lengths.push_back(std::ssize(sequence.tokens));
    const KeyedRandom random = random_of(sequence);
    batch.key = random.bits(batch.key);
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
  batch.inputs = {tensor_of(ids), tensor_of(positions), tensor_of(keys)};
  batch.targets = {tensor_of(target_rows), tensor_of(target_ids)};
  return batch;
}

Batch logits_batch(std::span<const Sequence> sequences) {
  Batch batch = training_batch(sequences);
  batch.targets[kTargetIds].reset();
  return batch;
}

Batch log_probability_batch(std::span<const Sequence> sequences) {
  Batch batch = training_batch(sequences);
  batch.objective = [](const at::Tensor& log_probabilities, const BlockContext& /*context*/) {
    return log_probabilities;
  };
  return batch;
}

int64_t tokens_of_training_batch(const Batch& batch) {
  if (batch.inputs.size() != kTokenKeys + 1 || batch.targets.size() != kTargetIds + 1 ||
      !batch.targets[kTargetIds].defined() || batch.objective)
    throw InputError("a language model gives its loss only for the batches of training_batch");
  return batch.inputs[kTokenIds].size(0);
}

Batch end_to_end(std::span<const Batch> parts) {
  if (parts.size() == 1) return parts[0];
  Batch whole = training_batch({});
  std::vector<Tensors> inputs;
  std::vector<Tensors> targets;
  for (const at::Tensor& none : whole.inputs) inputs.push_back({none});
  for (const at::Tensor& none : whole.targets) targets.push_back({none});
  int64_t first_row = 0;
  for (const Batch& part : parts) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].push_back(part.inputs[i].cpu());
    targets[kTargetRows].push_back(part.targets[kTargetRows].cpu().add(first_row));
    targets[kTargetIds].push_back(part.targets[kTargetIds].cpu());
    std::ranges::copy(part.sequence_lengths, std::back_inserter(whole.sequence_lengths));
    whole.key = KeyedRandom(whole.key).bits(part.key);
    first_row += tokens_of_training_batch(part);
  }
  for (size_t i = 0; i < inputs.size(); ++i) whole.inputs[i] = at::cat(inputs[i]);
  for (size_t i = 0; i < targets.size(); ++i) whole.targets[i] = at::cat(targets[i]);
  return whole;
}

Batch tokens_of(const Batch& batch, Range tokens) {
  Batch part{.key = batch.key};
  for (const at::Tensor& input : batch.inputs)
    part.inputs.push_back(input.narrow(0, tokens.begin, tokens.size()));
  return part;
}

Batch generation_batch(std::span<const int32_t> tokens, int64_t position,
                       std::shared_ptr<BlockCache> cache) {
  const int64_t count = std::ssize(tokens);
  if (count == 0) return logits_batch({});
  return {.inputs = {tensor_of({tokens.begin(), tokens.end()}),
                     at::arange(position, position + count, at::kLong)},
          .targets = {tensor_of({count - 1}), {}},
          .sequence_lengths = {count},
          .cache = std::move(cache)};
}

}  // namespace zerotrain
