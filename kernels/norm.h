#pragma once

#include "core/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Kernels;

struct Normalized {
  at::Tensor out;
  // x + addend. Carry the residual stream on from this, and backward adds its gradient for free.
  at::Tensor sum;
};

// Normalises each row of x + addend [rows, width]. `addend` and `bias` may be undefined.
Normalized add_and_normalize(const Kernels& kernels, const at::Tensor& x, const at::Tensor& addend,
                             const at::Tensor& weight, const at::Tensor& bias, NormKind kind,
                             double epsilon);

}  // namespace zerotrain
