#include "kernels/attention/reference_ops.h"

#include <ATen/ops/arange.h>

#include <cmath>

#include "kernels/array.h"
#include "kernels/attention/ops.h"
#include "kernels/scramble.h"

namespace zerotrain {
namespace {

// All tensors here broadcast to a matrix of AttentionWeights.
class ReferenceScores {
 public:
  explicit ReferenceScores(const AttentionWeights& op)
      : op_(op), capped_(matrix(op.dots) * op.scores.scale) {
    if (op.scores.softcap > 0) capped_.div_(op.scores.softcap).tanh_().mul_(op.scores.softcap);
    const at::Tensor own_keys = counting_from(op.own_key, op.queries).view({-1, 1, 1});
    positions_ = op.positions != nullptr ? by_query(op.positions, at::kInt) : own_keys;
    distances_ = own_keys - counting_from(0, op.keys);
  }

  at::Tensor matrix(Array array) const {
    return view_of(array, {op_.kv_heads, op_.queries, op_.heads / op_.kv_heads, op_.keys});
  }

  // Converts a tensor [queries, heads].
  at::Tensor by_row(const at::Tensor& values) const {
    return values.view({op_.queries, op_.kv_heads, -1, 1}).transpose(0, 1);
  }

  at::Tensor log_sum_exps() const {
    return by_row(view_of(op_.log_sum_exps, at::kFloat, {op_.queries, op_.heads}, op_.dots));
  }

  at::Tensor masked() const {
    return capped_.masked_fill(
        (distances_ < 0) | (distances_ > positions_) | (distances_ >= op_.scores.window),
        -INFINITY);
  }

  at::Tensor slopes_of_capping() const {
    return op_.scores.softcap > 0 ? 1 - (capped_ / op_.scores.softcap).square()
                                  : capped_.new_ones({});
  }

  at::Tensor dropped(const at::Tensor& values) const {
    const DropoutMask& mask = op_.dropout;
    if (mask.row_keys == nullptr) return values;
    const at::Tensor heads = counting_from(mask.first, op_.heads).view({op_.kv_heads, 1, -1, 1});
    const at::Tensor rows =
        scramble(by_query(mask.row_keys, at::kLong) + heads * int64_t{kKeyStepOfAHead}, mask.key);
    const at::Tensor noise = scramble(rows ^ (positions_ - distances_).clamp_min(0));
    return values * noise.ge(int64_t{mask.threshold}) * mask.scale;
  }

 private:
  at::Tensor counting_from(int64_t first, int64_t count) const {
    return at::arange(first, first + count, capped_.options().dtype(at::kLong));
  }

  at::Tensor by_query(const void* data, at::ScalarType type) const {
    return view_of(data, type, {op_.queries, 1, 1}, op_.dots);
  }

  const AttentionWeights& op_;
  at::Tensor capped_;
  at::Tensor positions_;
  at::Tensor distances_;  // how many tokens a key lies before the query
};

void reference_attention_weights(const AttentionWeights& op) {
  const ReferenceScores scores(op);
  const at::Tensor masked = scores.masked();
  scores.log_sum_exps().copy_(masked.logsumexp(3, /*keepdim=*/true));
  scores.matrix(op.weights).copy_(scores.dropped(masked.softmax(3)));
}

void reference_attention_weights_backward(const AttentionWeightsBackward& backward) {
  const AttentionWeights& op = backward.forward;
  const ReferenceScores scores(op);
  const at::Tensor softmax = scores.masked().sub_(scores.log_sum_exps()).exp_();
  scores.matrix(op.weights).copy_(scores.dropped(softmax));
  const std::array shape = {op.queries, op.heads, backward.head_size};
  const at::Tensor along_out =
      scores.by_row((as_fp32(backward.out, shape) * as_fp32(backward.d_out, shape)).sum(2));
  scores.matrix(backward.d_scores)
      .copy_((scores.dropped(scores.matrix(backward.d_weights)) - along_out)
                 .mul_(softmax)
                 .mul_(scores.slopes_of_capping()));
}

}  // namespace

void add_reference_ops_for_attention(Kernels& kernels) {
  kernels.attention_weights = reference_attention_weights;
  kernels.attention_weights_backward = reference_attention_weights_backward;
}

}  // namespace zerotrain
