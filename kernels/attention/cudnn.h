// cuDNN's attention, for sequences of one length. It builds a plan for each shape.
#pragma once

#include "kernels/attention/heads.h"

namespace zerotrain {

// The most tokens that cuDNN is given. Past this many, the other kernels bound their backward's
// workspace, and cuDNN does not.
constexpr int64_t kMostTokensForCudnn = 32768;

// Computes `causal_attention` for `count` sequences, with no sliding window, soft-capping or
// dropout.
at::Tensor cudnn_attention(const Heads& heads, int64_t count, float scale);

}  // namespace zerotrain
