// Attention from batched matmuls, with one kernel of ours between them, for the cases that no fused
// kernel of a device computes. Scores exist for one block of queries at a time, against only the
// keys that the block can see, and backward computes them again.
#pragma once

#include "kernels/attention/attention.h"

namespace zerotrain {

// Computes `causal_attention`. A block may span sequences, so short ones add no launches.
at::Tensor blockwise_attention(const Kernels& kernels, const Heads& heads,
                               const SequenceLayout& sequences, const AttentionScores& scores,
                               const Dropout& dropout);

// Computes `attention_workspace` for this kind of attention.
int64_t blockwise_attention_workspace(const AttentionShape& shape, int64_t element_bytes,
                                      int64_t window);

}  // namespace zerotrain
