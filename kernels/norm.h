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

struct NormSettings {
  NormKind kind = NormKind::kRms;
  double epsilon = 0;
  double weight_offset = 0;  // added to the weight, in fp32
};

// Normalises each row of x + addend [rows, width]. `addend` and `bias` may be undefined.
Normalized add_and_normalize(const Kernels& kernels, const at::Tensor& x, const at::Tensor& addend,
                             const at::Tensor& weight, const at::Tensor& bias,
                             const NormSettings& settings);

}  // namespace zerotrain
