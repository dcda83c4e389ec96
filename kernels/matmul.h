// Matmuls: cuBLAS on a GPU, and on a CPU our own kernel or LibTorch's. None is differentiable.
#pragma once

#include "device/aten.h"

namespace zerotrain {

// Returns a b + bias.
at::Tensor matmul_of(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});

// These compute target += scale a b, and target = scale a b, for matrices or for batches of them in
// one launch. The target's rows may be strided. With a scale, `b` should be the smaller operand.
void add_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                double scale = 1);
void write_matmul(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b,
                  double scale = 1);

}  // namespace zerotrain
