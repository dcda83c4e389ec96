// The reference implementations of Gated DeltaNet's operations, and the checks that self_check.h
// runs on those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_delta_net(Kernels& kernels);

std::span<const KernelCheck> delta_net_kernel_checks();

}  // namespace zerotrain
