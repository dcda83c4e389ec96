// The reference implementations of the MoE operations, and the checks that self_check.h runs on
// those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_experts(Kernels& kernels);

std::span<const KernelCheck> expert_kernel_checks();

}  // namespace zerotrain
