// Functions that inspect sharded state, for users and for messages. They are slow, and those that
// take a job or a communicator are collective.
#pragma once

#include "engine/blocks/tensor_spec.h"
#include "zero/optimizer.h"

namespace zerotrain {

// Returns the parameter groups that hold a part of the named tensor.
std::vector<int> groups_holding(const Layout& layout, const std::string& tensor);

// Returns the unsharded tensor, in fp32 on the host. Across the ranks, the local shards must hold
// each of its elements once.
at::Tensor gather_tensor(const TensorSpec& tensor, std::vector<LocalShard> local_shards,
                         MemoryTracker& memory_tracker, Communicator& world);

bool all_finite(const void* values, int64_t count, DType dtype);

// Names the model's last tensor whose gradient is not finite; empty if there is none. Backward
// spreads a NaN to all earlier blocks, so the last such tensor is nearest to the cause.
std::string last_non_finite_gradient(const Layout& layout, const ShardedOptimizer& optimizer,
                                     MemoryTracker& memory_tracker, Job& job);

}  // namespace zerotrain
