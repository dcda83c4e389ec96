// Matrix products: cuBLAS on a GPU and LibTorch's GEMM on a CPU, both through ATen.
#pragma once

#include "core/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

// a b + bias, and target += a b. Neither is differentiable.
at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});
void add_product(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b);

// x [tokens, in] to [tokens, out]; `bias` may be undefined. Backward adds the gradients of the
// weight and the bias straight to their sinks.
at::Tensor project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {},
                   WeightLayout layout = WeightLayout::kOutIn);

}  // namespace zerotrain
