// LibTorch's fused CUDA attention on packed (varlen) sequences, with no padding and no mask.
#pragma once

#include "kernels/attention/attention.h"

namespace zerotrain {

bool can_compute(RaggedAttention kernel, int64_t longest, const AttentionScores& scores);

// Whether flash takes these sequences in one call, with all their heads and without padding them.
bool fits_one_flash_call(int64_t tokens, int64_t sequences, int64_t head_size);

// Whether backward would draw the dropout masks that forward did.
bool can_drop(RaggedAttention kernel, const Heads& heads, int64_t longest);

// Computes `causal_attention` with `kernel`. Its dropout mask depends on the batch, and on this
// rank's heads. cuDNN takes the sequences that `cudnn` gives it.
at::Tensor ragged_attention(RaggedAttention kernel, const Heads& heads,
                            const SequenceLayout& sequences, const AttentionScores& scores,
                            const Dropout& dropout, const CudnnLengths& cudnn = {});

// Computes `attention_workspace` for these kernels, however the tokens are divided into sequences.
int64_t ragged_attention_workspace(const AttentionShape& shape, int64_t element_bytes);

}  // namespace zerotrain
