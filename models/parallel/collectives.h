// The collectives around a parallel region, of which each rank computes a part.
#pragma once

#include "comm/communicator.h"

namespace zerotrain {

// Returns `x` unchanged. Backward all-reduces the gradient.
at::Tensor enter_parallel_region(const at::Tensor& x, Communicator& group);

// All-reduces `term` in place. Backward passes the gradient on unchanged.
at::Tensor leave_parallel_region(const at::Tensor& term, Communicator& group);

// All-gathers every rank's `part`, along a new first dimension. Not differentiable.
at::Tensor stack_ranks(const at::Tensor& part, Communicator& group);

// Sends `to[i]` rows to rank i, and returns the `from[i]` rows that each rank sends. Not
// differentiable.
at::Tensor exchange_rows(const at::Tensor& rows, const RowCounts& to, const RowCounts& from,
                         Communicator& group);

}  // namespace zerotrain
