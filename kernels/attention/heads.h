// Turns the QKV projection's output into the heads that attention takes, with QK-norm and RoPE.
#pragma once

#include "kernels/norm.h"

namespace zerotrain {

// Attention reads `packed`, and gives its gradients to `parts`, so they need not be joined first.
struct Heads {
  // Wraps a tensor [tokens, heads + 2 * kv_heads, head_size], without changing it.
  static Heads of(const at::Tensor& qkv, int64_t heads);

  int64_t count() const { return parts[0].size(1); }
  // The tensors that get a gradient.
  Tensors operands() const { return {parts[0], parts[1], parts[2], sinks}; }

  at::Tensor packed;  // outside autograd
  Tensors parts;      // views of `packed`: the queries, the keys and the values
  at::Tensor sinks;   // attention sinks [heads], as in sinks.h; may be undefined
};

// The cosines and sines of each token's RoPE angles, times `amplitude`: fp32 [2, tokens,
// frequencies].
at::Tensor rope_table(const std::vector<float>& frequencies, double amplitude,
                      const at::Tensor& positions);

// RMSNorm of each query and key head. With no weights, there is none.
struct HeadNorms {
  Tensors weights;  // the queries' weight, and the keys' weight
  NormSettings settings;
};

// Applies the norms and RoPE. It may overwrite `qkv`, so nothing else may use that tensor. `rope`
// may be undefined.
Heads prepare_heads(const Kernels& kernels, const at::Tensor& qkv, int64_t heads,
                    const HeadNorms& norms, const at::Tensor& rope);

}  // namespace zerotrain
