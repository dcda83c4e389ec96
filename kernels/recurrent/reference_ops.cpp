#include "kernels/recurrent/reference_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/zeros_like.h>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain {
namespace {

// Each token gets the row that is `by` tokens before it, or zeros if there is none.
at::Tensor shifted_rows(const at::Tensor& rows, int64_t by) {
  if (std::abs(by) >= rows.size(0)) return at::zeros_like(rows);
  return at::constant_pad_nd(rows, {0, 0, by, -by});
}

// [tokens, 1]: whether a token's sequence reaches that far back.
at::Tensor reaches(const ShortConvolution& op, int64_t back) {
  return view_of(op.positions, at::kLong, {op.tokens, 1}, op.x).ge(back);
}

// Rows that lie `stride` elements apart, in fp32.
at::Tensor spaced_rows(Array array, int64_t rows, int64_t columns, int64_t stride) {
  return view_of(array, {(rows - 1) * stride + columns})
      .as_strided({rows, columns}, {stride, 1})
      .to(at::kFloat);
}

// [slices, columns]: the sum of each slice of the rows.
at::Tensor sums_of_slices(const at::Tensor& rows, int64_t slice_rows) {
  const int64_t missing = round_up(rows.size(0), slice_rows) - rows.size(0);
  return at::constant_pad_nd(rows, {0, 0, 0, missing}).view({-1, slice_rows, rows.size(1)}).sum(1);
}

void reference_convolve(const ShortConvolution& op) {
  const at::Tensor x = spaced_rows(op.x, op.tokens, op.channels, op.x_stride);
  const at::Tensor filter = as_fp32(op.weight, {op.kernel_size, op.channels}).flip(0);
  at::Tensor sum = x.new_zeros(x.sizes());
  if (is_present(op.bias)) sum += as_fp32(op.bias, op.channels);
  for (int64_t back = 0; back < op.kernel_size; ++back)
    sum += shifted_rows(x, back) * reaches(op, back) * filter[back];
  const ActivationForward activation{op.tokens,     op.channels,
                                     op.function,   false,
                                     array_of(sum), is_present(op.d_out) ? op.d_out : op.out};
  is_present(op.d_out) ? reference_kernels().activation_backward({activation, op.out})
                       : reference_kernels().activation_forward(activation);
}

void reference_convolve_backward(const ShortConvolutionBackward& backward) {
  const ShortConvolution& op = backward.forward;
  const at::Tensor x = spaced_rows(op.x, op.tokens, op.channels, op.x_stride);
  const at::Tensor filter = as_fp32(op.weight, {op.kernel_size, op.channels}).flip(0);
  const int64_t slices = ceil_div(op.tokens, backward.slice_tokens);
  at::Tensor d_x = at::zeros_like(x);
  for (int64_t back = 0; back < op.kernel_size; ++back) {
    const at::Tensor d_out = as_fp32(op.out, x.sizes()) * reaches(op, back);
    d_x += shifted_rows(d_out, -back) * filter[back];
    if (!is_present(backward.d_weight_slices)) continue;
    view_of(backward.d_weight_slices, {slices, op.kernel_size, op.channels})
        .select(1, op.kernel_size - 1 - back)
        .copy_(sums_of_slices(d_out * shifted_rows(x, back), backward.slice_tokens));
  }
  view_of(backward.d_x, x.sizes()).copy_(d_x);
}

// The operands of a GatedNorm in fp32, as [tokens, heads, columns].
struct GatedRows {
  explicit GatedRows(const GatedNorm& op)
      : x(as_fp32(op.x, {op.norm.rows / op.heads, op.heads, op.norm.columns})),
        gates(
            spaced_rows(op.gate.array, x.size(0), op.heads * op.norm.columns, op.gate.token_stride)
                .reshape(x.sizes())),
        weight(as_fp32(op.norm.weight, {op.gates_first ? op.heads : 1, op.norm.columns})),
        before(op.gates_first ? at::silu(gates) : x.new_ones({})),
        after(op.gates_first ? x.new_ones({}) : at::silu(gates)),
        factors((x * before).square().mean(2, /*keepdim=*/true).add_(op.norm.epsilon).rsqrt_()),
        unit(x * before * factors) {}

  at::Tensor x, gates, weight;
  at::Tensor before, after;  // these multiply the norm's input and its result
  at::Tensor factors, unit;
};

void reference_gated_norm(const GatedNorm& op) {
  const GatedRows rows(op);
  view_of(op.out, rows.x.sizes()).copy_(rows.unit * rows.weight * rows.after);
}

void reference_gated_norm_backward(const GatedNormBackward& op) {
  const auto [x, gates, weight, before, after, factors, unit] = GatedRows(op.forward);
  const at::Tensor d_out = as_fp32(op.forward.out, x.sizes());
  const at::Tensor d_unit = d_out * after * weight;
  const at::Tensor d_input = (d_unit - unit * (d_unit * unit).mean(2, /*keepdim=*/true)) * factors;
  view_of(op.d_x, x.sizes()).copy_(d_input * before);
  view_of(op.d_gate, x.sizes())
      .copy_(
          at::silu_backward(op.forward.gates_first ? d_input * x : d_out * unit * weight, gates));
  if (!is_present(op.d_weight_slices)) return;
  const at::Tensor sums = sums_of_slices((d_out * after * unit).flatten(1), op.slice_tokens);
  view_of(op.d_weight_slices, sums.sizes()).copy_(sums);
}

void reference_invert_triangles(const InvertTriangles& op) {
  const at::Tensor triangles = view_of(op.triangles, {op.count, op.size, op.size});
  const at::Tensor out = view_of(op.out, triangles.sizes()).zero_();
  out.diagonal(0, 1, 2).fill_(1);
  for (int64_t row = 1; row < op.size; ++row) {
    const at::Tensor factors = triangles.select(1, row).narrow(1, 0, row).unsqueeze(2);
    out.select(1, row).sub_((factors * out.narrow(1, 0, row)).sum(1));
  }
}

}  // namespace

void add_recurrent_reference_ops(Kernels& kernels) {
  kernels.convolve = reference_convolve;
  kernels.convolve_backward = reference_convolve_backward;
  kernels.gated_norm = reference_gated_norm;
  kernels.gated_norm_backward = reference_gated_norm_backward;
  kernels.invert_triangles = reference_invert_triangles;
}

}  // namespace zerotrain
