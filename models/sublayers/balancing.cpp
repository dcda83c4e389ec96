#include "models/sublayers/balancing.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "device/aten.h"

namespace zerotrain {

void add_routing(at::Tensor& routing, const at::Tensor& logits, const at::Tensor& chosen_ids) {
  const at::Tensor chosen = logits.new_zeros(logits.sizes(), at::kFloat).scatter_(1, chosen_ids, 1);
  const at::Tensor own = at::cat({logits.softmax(1, at::kFloat), chosen}, 1);
  routing = routing.defined() ? routing + own : own;
}

at::Tensor summed_balancing_loss(const at::Tensor& routing, int64_t layers,
                                 const TokenBatch& batch) {
  const int64_t experts = routing.size(1) / 2;
  const std::vector<int64_t> query_lengths = batch.sequences.query_lengths();
  const at::Tensor lengths = sent_to(routing.device(), at::tensor(at::ArrayRef(query_lengths)));
  const at::Tensor is_target =
      routing.new_zeros({routing.size(0), 1}).index_fill_(0, batch.target_rows, 1);
  // Running sums, unlike a scatter, add in a fixed order.
  const at::Tensor so_far = at::cat({routing, is_target}, 1)
                                .cumsum(0, at::kDouble)
                                .index_select(0, lengths.cumsum(0) - 1);
  const Tensors sums = so_far.diff(1, 0, so_far.new_zeros({1, so_far.size(1)})).split(experts, 1);
  const at::Tensor rows = lengths * layers;
  const at::Tensor losses = (sums[0] * sums[1]).sum(1) * experts / (rows * rows);
  return (losses * sums[2].squeeze(1)).sum().to(at::kFloat);
}

}  // namespace zerotrain
