#include "kernels/delta/reference_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros_like.h>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/delta/ops.h"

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

void reference_convolve(const ShortConvolution& op) {
  const at::Tensor x = as_fp32(op.x, {op.tokens, op.channels});
  const at::Tensor filter = as_fp32(op.weight, {op.kernel_size, op.channels}).flip(0);
  at::Tensor sum = at::zeros_like(x);
  for (int64_t back = 0; back < op.kernel_size; ++back)
    sum += shifted_rows(x, back) * reaches(op, back) * filter[back];
  view_of(op.out, x.sizes()).copy_(sum);
}

void reference_convolve_backward(const ShortConvolutionBackward& backward) {
  const ShortConvolution& op = backward.forward;
  const at::Tensor x = as_fp32(op.x, {op.tokens, op.channels});
  const at::Tensor filter = as_fp32(op.weight, {op.kernel_size, op.channels}).flip(0);
  const int64_t slices = ceil_div(op.tokens, backward.slice_tokens);
  at::Tensor d_x = at::zeros_like(x);
  for (int64_t back = 0; back < op.kernel_size; ++back) {
    const at::Tensor d_out = as_fp32(op.out, x.sizes()) * reaches(op, back);
    d_x += shifted_rows(d_out, -back) * filter[back];
    if (!is_present(backward.d_weight_slices)) continue;
    const at::Tensor terms = at::constant_pad_nd(
        d_out * shifted_rows(x, back), {0, 0, 0, slices * backward.slice_tokens - op.tokens});
    view_of(backward.d_weight_slices, {slices, op.kernel_size, op.channels})
        .select(1, op.kernel_size - 1 - back)
        .copy_(terms.view({slices, -1, op.channels}).sum(1));
  }
  view_of(backward.d_x, x.sizes()).copy_(d_x);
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

void add_reference_ops_for_delta_net(Kernels& kernels) {
  kernels.convolve = reference_convolve;
  kernels.convolve_backward = reference_convolve_backward;
  kernels.invert_triangles = reference_invert_triangles;
}

}  // namespace zerotrain
