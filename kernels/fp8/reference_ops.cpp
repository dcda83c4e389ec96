#include "kernels/fp8/reference_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/fp8/ops.h"

namespace zerotrain {
namespace {

constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;

at::Tensor exponents_of(const at::Tensor& numbers) {
  return numbers.view(at::kInt).bitwise_right_shift(kMantissaBits) - kExponentBias;
}

at::Tensor powers_of_two(const at::Tensor& exponents) {
  return (exponents + kExponentBias).bitwise_left_shift(kMantissaBits).view(at::kFloat);
}

void store_fp8(const Fp8Output& out, const at::Tensor& scaled, const at::Tensor& scales) {
  view_of(out.codes, at::kFloat8_e4m3fn, scaled.sizes(), out.scales).copy_(scaled);
  view_of(out.scales, {scaled.size(0), 1}).copy_(scales);
}

// The divisor is a tensor, since a GPU would multiply by a number's rounded reciprocal.
void quantize_into(const Fp8Output& out, const at::Tensor& matrix) {
  const at::Tensor x = matrix.to(at::kFloat);
  const at::Tensor most = x.abs().amax(1, /*keepdim=*/true);
  const at::Tensor exact = (most / most.new_full({}, kGreatestFp8)).clamp_min(kLeastFp8Scale);
  const at::Tensor below = powers_of_two(exponents_of(exact));
  const at::Tensor scales =
      at::where(below < exact, 2 * below, below).masked_fill(~most.isfinite(), INFINITY);
  store_fp8(out, x / scales, scales);
}

at::Tensor new_bf16_matrix(Array beside, int64_t rows, int64_t columns) {
  return view_of(beside, {1}).new_empty({rows, columns});
}

void quantize_rows(const QuantizeRows& op) {
  quantize_into(op.out, view_of(op.x, {op.rows, op.columns}));
}

void norm_to_fp8(const NormToFp8& op) {
  reference_kernels().norm_forward(op.forward);
  quantize_rows({op.forward.norm.rows, op.forward.norm.columns, op.forward.out, op.out});
}

void activation_to_fp8(const ActivationToFp8& op) {
  ActivationForward forward = op.forward;
  const at::Tensor out = new_bf16_matrix(forward.x, forward.rows, forward.columns);
  forward.out = array_of(out);
  reference_kernels().activation_forward(forward);
  quantize_into(op.out, out);
}

void activation_backward_to_fp8(const ActivationBackwardToFp8& op) {
  const at::Tensor d_x = new_bf16_matrix(op.forward.x, op.forward.rows, 2 * op.forward.columns);
  reference_kernels().activation_backward({op.forward, array_of(d_x)});
  quantize_into(op.d_x, d_x);
}

void transpose_fp8(const TransposeFp8& op) {
  const auto share_of = [&](const at::Tensor& scales) {
    if (op.share == ScaleShare::kWhole) return scales;
    const at::Tensor lower = powers_of_two(exponents_of(scales).bitwise_right_shift(1));
    return op.share == ScaleShare::kLowerHalf ? lower : scales / lower;
  };
  const at::Tensor greatest = view_of(op.greatest, {1, 1});
  const at::Tensor scale = at::where(greatest.isfinite(), share_of(greatest), greatest);
  const at::Tensor values =
      view_of(op.codes, at::kFloat8_e4m3fn, {op.rows, op.columns}, op.scales).to(at::kFloat) *
      (share_of(view_of(op.scales, {op.rows, 1})) / scale);
  const at::Tensor normal = values.masked_fill(values.abs() < kLeastNormalFp8, 0);
  store_fp8(op.out,
            at::constant_pad_nd(normal.t(), {0, round_up(op.rows, kFp8Alignment) - op.rows}),
            scale);
}

}  // namespace

void add_reference_ops_for_fp8(Kernels& kernels) {
  kernels.quantize_rows = quantize_rows;
  kernels.norm_to_fp8 = norm_to_fp8;
  kernels.activation_to_fp8 = activation_to_fp8;
  kernels.activation_backward_to_fp8 = activation_backward_to_fp8;
  kernels.transpose_fp8 = transpose_fp8;
}

}  // namespace zerotrain
