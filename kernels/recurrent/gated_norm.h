#pragma once

#include "device/aten.h"

namespace zerotrain {

struct Kernels;

struct GatedNormSettings {
  int64_t head_size = 0;
  double epsilon = 0;
  // If set, the gate multiplies the norm's input, and each head has a weight of its own. Otherwise
  // it multiplies the result, and the heads share the weight.
  bool gates_first = false;
};

// RMSNorm of each head of `x` [tokens, heads * head_size], gated by the SiLU of `gate`, which may
// be some columns of a wider matrix.
at::Tensor gated_norm(const Kernels& kernels, const at::Tensor& x, const at::Tensor& gate,
                      const at::Tensor& weight, const GatedNormSettings& settings);

}  // namespace zerotrain
