// Attention for sequences that share their prefixes. A prefix's keys and values are copied for each
// sequence that continues it, but only while attention runs. Its queries attend once.
#pragma once

#include "kernels/attention/attention.h"

namespace zerotrain {

// The keys and values of each sequence in turn, including those of its prefix.
class GatheredKeys {
 public:
  GatheredKeys(const Heads& heads, const SequenceLayout& sequences);

  // The token of each key.
  const at::Tensor& rows() const { return rows_; }
  // [keys, 2 * kv_heads, head_size]
  at::Tensor gather() const { return of_tokens_.index_select(0, rows_); }
  // Returns the gradients of the tokens' keys and values, from that of `gather`'s result.
  Tensors summed(const at::Tensor& gradient) const;

 private:
  at::Tensor of_tokens_;
  at::Tensor rows_;
};

// Whether one call of the flash kernel can take the sequences, within its planned workspace.
bool flash_can_share(const Heads& heads, const SequenceLayout& sequences,
                     const AttentionScores& scores);
at::Tensor flash_with_shared_prefixes(const Heads& heads, const SequenceLayout& sequences,
                                      const AttentionScores& scores);

// For the other kernels, this repeats the prefixes' queries too. Backward computes it again, so
// that no copy is kept.
at::Tensor attention_with_repeated_prefixes(const Kernels& kernels, const Heads& heads,
                                            const SequenceLayout& sequences,
                                            const AttentionScores& scores);

}  // namespace zerotrain
