// Matrix products: cuBLAS on a GPU, and on a CPU our own kernel or LibTorch's. None is
// differentiable.
#pragma once

#include "device/aten.h"

namespace zerotrain {

// a b + bias.
at::Tensor matmul_of(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});

// target += scale a b, and target = scale a b: of matrices, or of stacks of them in one launch. The
// target's rows may lie apart. With a scale, `b` should be the small one.
void add_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                double scale = 1);
void write_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                  double scale = 1);

}  // namespace zerotrain
