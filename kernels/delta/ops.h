// The fused operations of Gated DeltaNet.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// Each channel of a token becomes a weighted sum of itself and of the tokens before it in its
// sequence. The weight's last row multiplies the token itself.
struct ShortConvolution {
  int64_t tokens = 0;
  int64_t channels = 0;
  int64_t kernel_size = 0;
  const int64_t* positions = nullptr;
  Array weight;  // [kernel_size, channels]
  Array x;
  Array out;
};

struct ShortConvolutionBackward {
  ShortConvolution forward;  // its `out` holds the output's gradient
  Array d_x;
  // Partial sums of the weight's gradient, as in NormBackward: fp32 [slices, kernel_size,
  // channels]. The array may be absent.
  int64_t slice_tokens = 1;
  Array d_weight_slices;
};

// Inverts fp32 matrices that are taken to have ones on the diagonal, and zeros above it.
struct InvertTriangles {
  int64_t count = 0;
  int64_t size = 0;
  Array triangles;
  Array out;
};

}  // namespace zerotrain
