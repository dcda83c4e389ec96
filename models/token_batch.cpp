#include "models/token_batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

namespace zerotrain {
namespace {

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
  std::vector<int64_t> target_rows;
  std::vector<int64_t> target_ids;
  for (const Sequence& sequence : sequences) {
    if (sequence.tokens.empty()) continue;
    batch.sequence_lengths.push_back(std::ssize(sequence.tokens));
    for (size_t i = 0; i < sequence.tokens.size(); ++i) {
      if (i + 1 < sequence.labels.size() && sequence.labels[i + 1] != kIgnoredLabel) {
        target_rows.push_back(std::ssize(ids));
        target_ids.push_back(sequence.labels[i + 1]);
      }
      ids.push_back(sequence.tokens[i]);
      positions.push_back(static_cast<int64_t>(i));
    }
  }
  batch.inputs = {tensor_of(ids), tensor_of(positions)};
  batch.targets = {tensor_of(target_rows), tensor_of(target_ids)};
  return batch;
}

Batch logits_batch(std::span<const Sequence> sequences) {
  Batch batch = training_batch(sequences);
  batch.targets[kTargetIds].reset();
  return batch;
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
