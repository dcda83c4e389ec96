// cuDNN's attention, for sequences of one length. It builds a plan for each shape.
#pragma once

#include "kernels/attention/heads.h"

namespace zerotrain {

// Its backward's workspace is not bounded, as the other kernels' is past this.
constexpr int64_t kMostTokensForCudnn = 32768;

// As `causal_attention`, of `count` sequences, with no window, cap or dropout.
at::Tensor cudnn_attention(const Heads& heads, int64_t count, float scale);

}  // namespace zerotrain
