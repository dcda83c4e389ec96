// Looking into sharded state, for users and for messages. Slow, and collective where it takes a job
// or a communicator.
#pragma once

#include "engine/blocks/tensor_spec.h"
#include "zero/optimizer.h"

namespace zerotrain {

// The groups with a part of a named tensor.
std::vector<int> groups_holding(const Layout& layout, const std::string& tensor);

// In fp32 on the host. Over all ranks, the holdings must have each of its elements once.
at::Tensor gather_tensor(const TensorSpec& tensor, std::vector<LocalShard> local_shards,
                         MemoryTracker& memory_tracker, Communicator& world);

bool all_finite(const void* values, int64_t count, DType dtype);

// Backward spreads a NaN to all that comes before it, so the last such tensor is nearest to the
// cause. Empty if there is none.
std::string last_non_finite_gradient(const Layout& layout, const ShardedOptimizer& optimizer,
                                     MemoryTracker& memory_tracker, Job& job);

}  // namespace zerotrain
