#pragma once

#include "device/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Kernels;

struct Filters {
  at::Tensor weight;  // [channels, kernel_size]
  at::Tensor bias;    // may be undefined
  Activation function = Activation::kSilu;
};

// A causal depthwise convolution, and then an activation. It mixes each channel of `x` [tokens,
// channels] with those of the few tokens before it, within its sequence. `x` may be some columns of
// a wider matrix.
at::Tensor convolve_within_sequences(const Kernels& kernels, const at::Tensor& x,
                                     const Filters& filters, const at::Tensor& positions);

}  // namespace zerotrain
