#include "kernels/fp8/rows.h"

#include <ATen/ops/_scaled_mm.h>

#include "core/error.h"
#include "core/slice.h"
#include "kernels/array.h"

namespace zerotrain {
namespace {

struct RowScales {
  explicit RowScales(const at::Tensor& scales) : of_rows(scales), greatest(scales.amax()) {}

  at::Tensor of_rows;
  at::Tensor greatest;
};

Fp8Rows transposed_at(const Kernels& kernels, const Fp8Rows& x, const RowScales& scales,
                      ScaleShare share) {
  const int64_t rows = x.codes.size(0);
  const int64_t columns = x.codes.size(1);
  Fp8Rows out = Fp8Rows::empty(x.codes, columns, round_up(rows, kFp8Alignment));
  kernels.transpose_fp8({rows, columns, x.as_output().codes, array_of(scales.of_rows),
                         array_of(scales.greatest), share, out.as_output()});
  return out;
}

}  // namespace

Fp8Rows Fp8Rows::empty(const at::Tensor& beside, int64_t rows, int64_t columns) {
  ZEROTRAIN_ASSERT(columns % kFp8Alignment == 0);
  return {beside.new_empty({rows, columns}, at::kFloat8_e4m3fn),
          beside.new_empty({rows, 1}, at::kFloat)};
}

Fp8Output Fp8Rows::as_output() const {
  return {static_cast<uint8_t*>(codes.data_ptr()), array_of(scales)};
}

Fp8Rows to_fp8(const Kernels& kernels, const at::Tensor& matrix) {
  const at::Tensor x = matrix.detach().contiguous();
  ZEROTRAIN_ASSERT(dtype_of(x) == DType::kBf16 &&
                   reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0);
  Fp8Rows out = Fp8Rows::empty(x, x.size(0), x.size(1));
  kernels.quantize_rows({x.size(0), x.size(1), array_of(x), out.as_output()});
  return out;
}

Fp8Rows transposed(const Kernels& kernels, const Fp8Rows& x) {
  return transposed_at(kernels, x, RowScales(x.scales), ScaleShare::kWhole);
}

std::pair<Fp8Rows, Fp8Rows> transposed_together(const Kernels& kernels, const Fp8Rows& a,
                                                const Fp8Rows& b) {
  const RowScales products(a.scales.mul(b.scales));
  return {transposed_at(kernels, a, products, ScaleShare::kLowerHalf),
          transposed_at(kernels, b, products, ScaleShare::kUpperHalf)};
}

at::Tensor fp8_matmul(const Fp8Rows& a, const Fp8Rows& b, const Fp8MatmulOptions& options) {
  at::Tensor out = options.out.defined()
                       ? options.out
                       : a.codes.new_empty({a.codes.size(0), b.codes.size(0)}, at::kBFloat16);
  const auto bias = options.bias.defined() ? std::optional(options.bias.detach()) : std::nullopt;
  return at::_scaled_mm_out(out, a.codes, b.codes.t(), a.scales, b.scales.view({1, -1}), bias,
                            std::nullopt, at::kBFloat16, options.sums_fast);
}

}  // namespace zerotrain
