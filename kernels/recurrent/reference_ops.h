// The reference implementations of the recurrent mixers' operations, and the checks that
// self_check.h runs on those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_recurrent_reference_ops(Kernels& kernels);

std::span<const KernelCheck> convolution_kernel_checks();
std::span<const KernelCheck> delta_rule_kernel_checks();
std::span<const KernelCheck> mamba_kernel_checks();

}  // namespace zerotrain
