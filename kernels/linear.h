// Matrix products: cuBLAS on a GPU, and on a CPU our own kernel or LibTorch's.
#pragma once

#include <functional>

#include "core/aten.h"
#include "core/slice.h"
#include "kernels/dropout.h"

namespace zerotrain {

// a b + bias, and target += a b. Neither is differentiable. The target's rows may lie apart.
at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});
void add_product(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b);

// The input [tokens, features] of a projection. Backward needs it for the weight's gradient, and
// calls `rebuild`, if there is one, instead of keeping it.
struct Features {
  at::Tensor values;
  std::function<at::Tensor()> rebuild;
};

// To [tokens, out]; `bias` may be undefined. Backward adds the gradients of the weight and the bias
// straight to their sinks.
at::Tensor project(const Features& x, const at::Tensor& weight, const at::Tensor& bias = {},
                   WeightLayout layout = WeightLayout::kOutIn);

// As `project` with no bias, but each equal part of the weight's rows sees `x` through a dropout of
// its own. Backward drops `x` again, so it keeps no more than `project` does.
at::Tensor project_dropped(const Kernels& kernels, const Features& x, const at::Tensor& weight,
                           const std::vector<Dropout>& parts);

// Some columns of a result, and the matrix [columns, rank] that adds to them.
struct LowRankTerm {
  Range columns;
  Range reduced_columns;  // `rank` of them
  at::Tensor up;
};

// Adds to each term's columns of `y` its columns of `reduced` times its
// matrix. It overwrites `y`, so nothing else may use that.
at::Tensor add_low_rank(const at::Tensor& y, const at::Tensor& reduced,
                        const std::vector<LowRankTerm>& terms);

}  // namespace zerotrain
