#pragma once

#include "device/aten.h"

namespace zerotrain {

struct Kernels;

// RMSNorm of each head of `x` [tokens, heads * head_size], times the SiLU of `gate`. The heads
// share `weight` [head_size]. `gate` may be some columns of a wider matrix.
at::Tensor gated_norm(const Kernels& kernels, const at::Tensor& x, const at::Tensor& gate,
                      const at::Tensor& weight, double epsilon);

}  // namespace zerotrain
