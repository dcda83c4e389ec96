// The reference implementations of generation's operations, and the checks that self_check.h runs
// on those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_decoding(Kernels& kernels);

std::span<const KernelCheck> decoding_kernel_checks();

}  // namespace zerotrain
