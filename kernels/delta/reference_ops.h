// The reference implementations of Gated DeltaNet's operations, and the checks that self_check.h
// runs on those operations.
#pragma once

#include "kernels/self_check.h"

namespace zerotrain {

void add_reference_ops_for_delta_net(Kernels& kernels);

Tensors run_convolve(const Kernels& kernels, const Trial& trial);
Tensors run_convolve_backward(const Kernels& kernels, const Trial& trial);
Tensors run_gated_norm(const Kernels& kernels, const Trial& trial);
Tensors run_delta_rule(const Kernels& kernels, const Trial& trial);
Tensors run_invert_triangles(const Kernels& kernels, const Trial& trial);

}  // namespace zerotrain
