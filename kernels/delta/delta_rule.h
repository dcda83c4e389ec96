// The gated delta rule. Each head has a matrix S that maps keys to values, and for each token
//
//   S = decay * S;   S += strength * key' (value - key S);   result = query S
//
// Sequences lie end to end, and the decay at the start of each is 0.
#pragma once

#include "device/aten.h"
#include "kernels/delta/heads.h"
#include "zerotrain/block.h"

namespace zerotrain {

struct Kernels;

struct DeltaInputs {
  at::Tensor qkv;              // [tokens, qkv_channels]; the rule normalises queries and keys
  at::Tensor log_decays;       // fp32 [tokens, value heads]
  at::Tensor strength_logits;  // the same shape; a strength (beta) is the sigmoid of its logit
  at::Tensor positions;
};

// Returns [tokens, value_channels]. In generation, `state` is S before the first token, or
// undefined, and becomes S after the last. In training it is null.
at::Tensor delta_rule(const Kernels& kernels, const DeltaHeads& heads, const DeltaInputs& inputs,
                      at::Tensor* state = nullptr);

// The same for one token of each of several sequences, whose states lie at `slots` of `states`.
at::Tensor delta_rule_step(const Kernels& kernels, const DeltaHeads& heads,
                           const DeltaInputs& inputs, const at::Tensor& states,
                           const at::Tensor& slots);

// The fused kernels take heads of the published size. On a GPU they also need bf16.
bool fits_fused_delta_rule(const DeltaHeads& heads, bool gpu, bool bf16);

// Neither figure counts the inputs, the output or their gradients.
struct DeltaMemory {
  int64_t saved = 0;      // for backward
  int64_t workspace = 0;  // of backward
};

DeltaMemory delta_rule_memory(const DeltaHeads& heads, const PlannedBatch& batch);

}  // namespace zerotrain
