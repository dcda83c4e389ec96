#pragma once

#include <span>

#include "kernels/attention/heads.h"
#include "kernels/attention/sequence_layout.h"
#include "kernels/dropout.h"

namespace zerotrain {

// Causal attention within each sequence. Consecutive query heads share a key-value head. Returns
// [tokens, heads * head_size].
at::Tensor causal_attention(const Kernels& kernels, const Heads& heads,
                            const SequenceLayout& sequences, const AttentionScores& scores,
                            const Dropout& dropout = {});

struct AttentionShape {
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  bool has_sinks = false;
};

// The temporary bytes that attention's backward needs on a GPU, besides the gradients of its input
// and output.
int64_t attention_workspace(const AttentionShape& shape, int64_t element_bytes,
                            const AttentionScores& scores);

}  // namespace zerotrain
