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
  at::Tensor qkv;         // [tokens, features]; queries and keys are normalised here
  at::Tensor log_decays;  // fp32 [tokens, value heads]
  at::Tensor strengths;   // likewise
  at::Tensor positions;
};

// Returns [tokens, value features]. `state` is S before the first token, or undefined, and becomes
// S after the last.
at::Tensor delta_rule(const Kernels& kernels, const DeltaHeads& heads, const DeltaInputs& inputs,
                      at::Tensor& state);

// Besides its inputs and its result: what it keeps for backward, and takes there for a moment.
int64_t delta_rule_kept_bytes(const DeltaHeads& heads, int64_t tokens, bool gpu);
int64_t delta_rule_workspace(const DeltaHeads& heads, int64_t tokens, bool gpu);

}  // namespace zerotrain
