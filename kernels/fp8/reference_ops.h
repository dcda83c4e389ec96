// The reference implementations of the FP8 operations, and their checks.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_fp8(Kernels& kernels);

std::span<const KernelCheck> fp8_kernel_checks();

// Why LibTorch's FP8 matmul cannot be used on this GPU; nothing if it can.
std::optional<std::string> fault_of_fp8_matmul(const Kernels& kernels, at::Device gpu);

}  // namespace zerotrain
