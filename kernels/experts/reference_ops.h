// The reference implementations of the MoE operations, and the checks that self_check.h runs on
// those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_experts(Kernels& kernels);

Tensors run_route(const Kernels& kernels, const Trial& trial);
Tensors run_route_backward(const Kernels& kernels, const Trial& trial);
Tensors run_sort_routed_tokens(const Kernels& kernels, const Trial& trial);
Tensors run_spread_rows(const Kernels& kernels, const Trial& trial);
Tensors run_activate_routed(const Kernels& kernels, const Trial& trial);
Tensors run_activate_routed_backward(const Kernels& kernels, const Trial& trial);
Tensors run_combine_rows(const Kernels& kernels, const Trial& trial);
Tensors run_add_expert_terms(const Kernels& kernels, const Trial& trial);

}  // namespace zerotrain
