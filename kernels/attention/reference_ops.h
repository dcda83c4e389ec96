// The reference implementations of attention's operations, and the checks that self_check.h runs on
// those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_attention(Kernels& kernels);

Tensors run_attention_weights(const Kernels& kernels, const Trial& trial);
Tensors run_attention_weights_backward(const Kernels& kernels, const Trial& trial);

}  // namespace zerotrain
