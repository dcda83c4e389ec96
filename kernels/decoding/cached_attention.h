// Attention in generation, over a KV cache in pages.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/decoding/ops.h"

namespace zerotrain {

// Where the tokens of a pass lie in the cache. The tensors are int64, on the device.
struct PagedTokens {
  // The leading sequences, which start in this pass. They get the attention of training.
  SequenceLayout fresh;
  at::Tensor rows;  // each token's row of the cache
  // As in PagedAttention.
  at::Tensor positions;
  at::Tensor first_pages;
  at::Tensor pages;
  int64_t longest = 0;  // the most keys that a token after the fresh sequences has
};

// Writes the tokens' keys and values to `cache`, which is [rows, 2 * kv_heads, head_size], and
// returns their causal attention. It is not differentiable.
at::Tensor cached_attention(const Kernels& kernels, const Heads& heads, const at::Tensor& cache,
                            const PagedTokens& tokens, const AttentionScores& scores);

}  // namespace zerotrain
