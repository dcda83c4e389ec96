// Each fused operation in plain ATen. These define what the kernels must compute, and replace one
// that fails its start-up check.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "kernels/array.h"

namespace zerotrain {
namespace {

at::Tensor as_fp32(Array array, at::IntArrayRef shape) {
  return view_of(array, shape).to(at::kFloat);
}

// [rows, columns], true at each row's target.
at::Tensor target_mask(const int64_t* targets, int64_t rows, int64_t columns, Array beside) {
  const at::Tensor column_of_row = view_of(targets, at::kLong, {rows, 1}, beside);
  return column_of_row == at::arange(columns, column_of_row.options());
}

void adam_update(const AdamUpdate& op) {
  const AdamFactors& f = op.factors;
  const at::Tensor old = as_fp32(op.master, op.count);
  const at::Tensor g = f.gradient_scale * as_fp32(op.gradient, op.count) + f.coupled_decay * old;
  const at::Tensor m = f.beta1 * as_fp32(op.first_moment, op.count) + f.one_minus_beta1 * g;
  const at::Tensor v = f.beta2 * as_fp32(op.second_moment, op.count) + f.one_minus_beta2 * g * g;
  const at::Tensor updated =
      f.keep * old - f.step_size * m / (v.sqrt() * f.inverse_sqrt_correction2 + f.epsilon);
  view_of(op.first_moment, op.count).copy_(m);
  view_of(op.second_moment, op.count).copy_(v);
  view_of(op.master, op.count).copy_(updated);
  if (op.weights.data != nullptr) view_of(op.weights, op.count).copy_(updated);
}

void sum_squares(const SumSquares& op) {
  view_of(op.total, at::kDouble, {}, op.values)
      .add_(as_fp32(op.values, op.count).square().sum(at::kDouble));
}

void log_sum_exp(const LogSumExp& op) {
  const at::Tensor logits = as_fp32(op.logits, {op.rows, op.columns});
  const at::Tensor is_target = target_mask(op.targets, op.rows, op.columns, op.logits);
  view_of(op.log_sums, at::kFloat, op.rows, op.logits).copy_(logits.logsumexp(1));
  view_of(op.target_logits, at::kFloat, op.rows, op.logits)
      .copy_(at::where(is_target, logits, 0).sum(1));
}

void softmax_gradient(const SoftmaxGradient& op) {
  const at::Tensor logits = view_of(op.logits, {op.rows, op.columns});
  const at::Tensor log_sums = view_of(op.log_sums, at::kFloat, {op.rows, 1}, op.logits);
  const at::Tensor one_hot = target_mask(op.targets, op.rows, op.columns, op.logits).to(at::kFloat);
  logits.copy_(op.scale * ((logits.to(at::kFloat) - log_sums).exp() - one_hot));
}

}  // namespace

Kernels twin_kernels() {
  return {.adam_update = adam_update,
          .sum_squares = sum_squares,
          .log_sum_exp = log_sum_exp,
          .softmax_gradient = softmax_gradient};
}

}  // namespace zerotrain
