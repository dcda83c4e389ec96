#pragma once

#include "core/slice.h"
#include "device/aten.h"
#include "engine/blocks/cached_pass.h"
#include "engine/blocks/tensor_spec.h"
#include "models/cost.h"
#include "models/lora/tuning_plan.h"
#include "models/parallel/parallelism.h"
#include "models/spec/architecture.h"

namespace zerotrain {

// The blocks that one rank runs. They take the batches of token_batch.h.
Model build_language_model(const Architecture& architecture, const Parallelism& parallelism = {},
                           const Tuning& tuning = {});

// The cost of a block that `build_language_model` made.
Cost cost_of(const Block& block, const PlannedBatch& batch);
// The sum over such blocks, without their scratch.
Cost cost_of(const Model& model, const PlannedBatch& batch);

// What such a block keeps in generation. It finds these tensors in its batch's cache.
std::vector<CachedTensor> cached_tensors_of(const Block& block);

}  // namespace zerotrain
