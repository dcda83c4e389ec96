// LibTorch's fused CUDA attention on sequences that lie end to end, with no padding and no mask.
#pragma once

#include "kernels/attention/attention.h"

namespace zerotrain {

bool can_compute(RaggedAttention kernel, int64_t longest, const AttentionScores& scores);

// Whether backward would draw the dropout masks that forward did.
bool can_drop(RaggedAttention kernel, const Heads& heads, int64_t longest);

// As `causal_attention`. What it drops depends on the batch, and on this rank's heads.
at::Tensor ragged_attention(RaggedAttention kernel, const Heads& heads,
                            const SequenceLayout& sequences, const AttentionScores& scores,
                            const Dropout& dropout);

// One token's query, and all the keys and values that it sees, each [tokens, heads, head_size].
// Returns [1, heads * head_size]. Not differentiable.
at::Tensor attention_of_one_token(RaggedAttention kernel, const Tensors& qkv, float scale);

// The most that backward takes for its fp32 sums, however the tokens are cut into sequences.
int64_t ragged_attention_workspace(int64_t tokens, int64_t heads, int64_t head_size);

// What one call takes, as a count of tokens with all their heads.
int64_t ragged_tokens_at_once(int64_t tokens, int64_t kv_heads);

}  // namespace zerotrain
