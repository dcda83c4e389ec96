// The gated delta rule. Each head has a matrix S that maps keys to values, and for each token
//
//   S = decay * S;   S += strength * key' (value - key S);   result = query S
//
// Sequences lie end to end, and the decay at the start of each is 0.
#pragma once

#include "device/aten.h"
#include "kernels/delta/heads.h"

namespace zerotrain {

struct Kernels;

struct DeltaInputs {
  at::Tensor qkv;         // [tokens, qkv_channels]; the rule normalises queries and keys
  at::Tensor log_decays;  // fp32 [tokens, value heads]
  at::Tensor strengths;   // beta: fp32 [tokens, value heads]
  at::Tensor positions;
};

// Returns [tokens, value_channels]. `state` is S before the first token, or undefined, and becomes
// S after the last.
at::Tensor delta_rule(const Kernels& kernels, const DeltaHeads& heads, const DeltaInputs& inputs,
                      at::Tensor& state);

// The bytes that `delta_rule` keeps for backward, and the temporary bytes that its backward needs.
// Neither counts the inputs or the output.
int64_t delta_rule_kept_bytes(const DeltaHeads& heads, int64_t tokens, bool gpu);
int64_t delta_rule_workspace(const DeltaHeads& heads, int64_t tokens, bool gpu);

}  // namespace zerotrain
