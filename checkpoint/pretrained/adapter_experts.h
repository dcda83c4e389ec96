// Under transformers 4 each expert was a module, with adapters of its own.
#pragma once

#include "checkpoint/formats/tensor_store.h"
#include "models/spec/architecture.h"

namespace zerotrain {

// Replaces the per-expert adapters among `tensors` by one adapter for each projection of all of a
// layer's experts. Those of the gate and up projections become one of twice the rank; returns
// whether any did. Throws InputError unless all of a layer's experts have the same adapters.
bool fuse_adapters_of_experts(std::vector<StoredSlice>& tensors, int64_t rank,
                              const Architecture& architecture);

}  // namespace zerotrain
