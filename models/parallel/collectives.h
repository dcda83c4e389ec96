// The collectives around a tensor-parallel region, of which each rank computes a part.
#pragma once

#include "device/aten.h"

namespace zerotrain {

class Communicator;

// Returns `x` unchanged. Backward all-reduces the gradient.
at::Tensor enter_tensor_parallel_region(const at::Tensor& x, Communicator& group);

// All-reduces `term` in place. Backward passes the gradient on unchanged.
at::Tensor leave_tensor_parallel_region(const at::Tensor& term, Communicator& group);

// All-gathers every rank's `part`, along a new first dimension. Not differentiable.
at::Tensor stack_ranks(const at::Tensor& part, Communicator& group);

}  // namespace zerotrain
