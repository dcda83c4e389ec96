#pragma once

#include "device/aten.h"

namespace zerotrain {

struct Kernels;

// A causal depthwise convolution: it mixes each channel of `x` [tokens, channels] with those of the
// few tokens before it, within its sequence. `weight` is [channels, kernel_size].
at::Tensor convolve_within_sequences(const Kernels& kernels, const at::Tensor& x,
                                     const at::Tensor& weight, const at::Tensor& positions);

}  // namespace zerotrain
