// LibTorch's fused CUDA attention on sequences that lie end to end, in one call and with no mask.
#pragma once

#include <span>

#include "core/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

// The fastest kernel that runs on this GPU and agrees, forward and backward, with attention on one
// sequence at a time. Flash attention needs 16 bits and Ampere.
RaggedAttention working_ragged_attention(at::Device device, DType dtype);

bool can_compute(RaggedAttention kernel, int64_t head_size, int64_t longest,
                 const AttentionScores& scores);

// Causal. `qkv` are three tensors [tokens, heads, head_size]. Returns [tokens, heads * head_size].
at::Tensor ragged_attention(RaggedAttention kernel, Tensors qkv, std::span<const int64_t> lengths,
                            const AttentionScores& scores);

}  // namespace zerotrain
