// Unfused attention, built from matmuls, for the cases that no fused kernel of a device computes.
#pragma once

#include "kernels/dropout.h"

namespace zerotrain {

// Causal attention over `count` sequences of one length. `qkv` is laid out like `Heads::operands`.
// A sequence's queries belong to the last of its keys. Returns [tokens, heads * head_size]. Scores
// exist for one block of queries at a time, and backward computes them again.
at::Tensor blockwise_attention(const Kernels& kernels, const Tensors& qkv, int64_t count,
                               const AttentionScores& scores, const Dropout& dropout);

// The peak bytes of a block's scores, in backward.
int64_t blockwise_attention_workspace(int64_t tokens, int64_t heads);

}  // namespace zerotrain
