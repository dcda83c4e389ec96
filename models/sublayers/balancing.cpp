#include "models/sublayers/balancing.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include "models/parallel/collectives.h"

namespace zerotrain {

void add_routing(at::Tensor& routing, const at::Tensor& logits, const at::Tensor& chosen_ids) {
  const at::Tensor chosen = logits.new_zeros(logits.sizes(), at::kFloat).scatter_(1, chosen_ids, 1);
  const at::Tensor own = at::cat({logits.softmax(1, at::kFloat), chosen}, 1);
  routing = routing.defined() ? routing + own : own;
}

at::Tensor summed_balancing_loss(const at::Tensor& routing, int64_t layers,
                                 const at::Tensor& target_rows, const ForwardContext& context) {
  const int64_t experts = routing.size(1) / 2;
  const at::Tensor offsets =
      sent_to(routing.device(), at::tensor(at::ArrayRef(context.tile.sequences.query_offsets)));
  const at::Tensor is_target =
      routing.new_zeros({routing.size(0), 1}).index_fill_(0, target_rows, 1);
  // Running sums, unlike a scatter, add in a fixed order.
  const at::Tensor so_far =
      at::constant_pad_nd(at::cat({routing, is_target}, 1), {0, 0, 1, 0}).cumsum(0, at::kDouble);
  const Range own = context.own_tokens;
  at::Tensor of_sequences =
      so_far.index_select(0, (offsets - own.begin).clamp(0, own.size())).diff(1, 0);
  if (context.is_split) of_sequences = leave_parallel_region(of_sequences, context.mesh.sequence());
  const Tensors sums = of_sequences.split(experts, 1);
  const at::Tensor rows = offsets.diff() * layers;
  const at::Tensor losses = (sums[0] * sums[1]).sum(1) * experts / (rows * rows);
  return (losses * sums[2].squeeze(1)).sum().to(at::kFloat);
}

}  // namespace zerotrain
