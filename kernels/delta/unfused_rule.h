// The delta rule in ATen. It is the reference implementation, and runs wherever the fused kernels
// cannot.
#pragma once

#include "kernels/delta/delta_rule.h"

namespace zerotrain {

at::Tensor unfused_delta_rule(const Kernels& kernels, const DeltaHeads& heads,
                              const DeltaInputs& inputs, at::Tensor* state);

DeltaMemory unfused_delta_rule_memory(const DeltaHeads& heads, int64_t tokens, bool gpu);

}  // namespace zerotrain
