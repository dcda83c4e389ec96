#pragma once

#include "device/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Kernels;

// A causal depthwise convolution, and then an activation. It mixes each channel of `x` [tokens,
// channels] with those of the few tokens before it, within its sequence. `x` may be some columns of
// a wider matrix. `weight` is [channels, kernel_size].
at::Tensor convolve_within_sequences(const Kernels& kernels, const at::Tensor& x,
                                     const at::Tensor& weight, const at::Tensor& positions,
                                     Activation function);

}  // namespace zerotrain
