// The recurrences of linear attention. Each head has a matrix S that maps keys to values, and for
// each token
//
//   the delta rule   S = decay * S;   S += strength * key' (value - key S);   result = query S
//   Mamba-2          S = decay * S;   S += strength * key' value;   result = query S + skip * value
//
// Sequences lie end to end, and the decay at the start of each is 0.
#pragma once

#include "device/aten.h"
#include "kernels/recurrent/heads.h"
#include "zerotrain/block.h"

namespace zerotrain {

struct Kernels;

struct RecurrentInputs {
  // The tensors that get a gradient.
  Tensors variables() const { return {qkv, log_decays, strengths, skips}; }
  RecurrentInputs of_tokens(int64_t first, int64_t count) const;

  at::Tensor qkv;         // [tokens, qkv_channels]; the delta rule normalises queries and keys
  at::Tensor log_decays;  // fp32 [tokens, value heads]
  // The same shape. The delta rule takes the sigmoid of these, which is its beta.
  at::Tensor strengths;
  at::Tensor positions;
  at::Tensor skips;  // fp32 [value heads]; only Mamba-2 has them
};

// Returns [tokens, value_channels]. In generation, `state` is S before the first token, and is
// updated in place to S after the last. In training it is undefined.
at::Tensor recur(const Kernels& kernels, const RecurrentHeads& heads, const RecurrentInputs& inputs,
                 const at::Tensor& state = {});

// The same for one token of each of several sequences, whose states lie at `slots` of `states`.
at::Tensor recur_once(const Kernels& kernels, const RecurrentHeads& heads,
                      const RecurrentInputs& inputs, const at::Tensor& states,
                      const at::Tensor& slots);

// Neither figure counts the inputs, the output or their gradients.
struct RecurrenceMemory {
  int64_t saved = 0;      // for backward
  int64_t workspace = 0;  // of backward
};

RecurrenceMemory recurrence_memory(const RecurrentHeads& heads, const PlannedBatch& batch);

}  // namespace zerotrain
