// The collectives around a stretch of a block that each tensor-parallel rank computes a part of.
#pragma once

#include "device/aten.h"

namespace zerotrain {

class Communicator;

// Passes `x` on. Backward sums the ranks' gradients.
at::Tensor enter_tensor_parallel_region(const at::Tensor& x, Communicator& group);

// Sums the ranks' terms, in place. Backward passes the gradient on.
at::Tensor leave_tensor_parallel_region(const at::Tensor& term, Communicator& group);

// Every rank's `part`, along a new first dimension. Not differentiable.
at::Tensor stack_ranks(const at::Tensor& part, Communicator& group);

}  // namespace zerotrain
