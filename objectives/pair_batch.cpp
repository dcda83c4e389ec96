#include "objectives/pair_batch.h"

#include <ATen/ops/segment_reduce.h>
#include <ATen/ops/tensor.h>

namespace zerotrain {

TokenBatch pair_batch(const Dataset& dataset, std::span<const int64_t> pairs,
                      std::span<const Sequence> sequences, bool shares_prefixes) {
  std::vector<int64_t> target_counts;
  std::vector<int64_t> groups;
  for (const int64_t pair : pairs) {
    std::ranges::copy(dataset.targets_of_answers(pair), std::back_inserter(target_counts));
    if (shares_prefixes) groups.push_back(dataset.size_of_sample(pair).sequences);
  }
  TokenBatch batch = TokenBatch::of(sequences, groups);
  batch.objective_inputs = {at::tensor(at::ArrayRef(target_counts))};
  batch.objective = [](const at::Tensor& log_probabilities, const BlockContext& context) {
    return pair_scores(log_probabilities, TokenBatch::from(context.batch));
  };
  return batch;
}

// The sums are in fp64, since the loss depends on a small difference between two large ones.
at::Tensor pair_scores(const at::Tensor& log_probabilities, const TokenBatch& batch) {
  const at::Tensor in_fp64 = log_probabilities.to(at::kDouble);
  if (in_fp64.numel() == 0) return in_fp64.view({0, 2});
  return at::segment_reduce(in_fp64, "sum", batch.objective_inputs.front(), {}, {}, 0,
                            /*unsafe=*/true)
      .view({-1, 2});
}

}  // namespace zerotrain
