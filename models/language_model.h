#pragma once

#include "core/slice.h"
#include "device/aten.h"
#include "engine/blocks/tensor_spec.h"
#include "models/cost.h"
#include "models/lora/tuning_plan.h"
#include "models/parallel/tensor_parallel_plan.h"
#include "models/spec/architecture.h"

namespace zerotrain {

// The blocks that one tensor-parallel rank runs. They take the batches of token_batch.h.
Model build_language_model(const Architecture& architecture,
                           const TensorParallelism& parallelism = {}, const Tuning& tuning = {});

// The sum over the blocks of a model that `build_language_model` made, without their scratch.
Cost cost_of(const Model& model, const PlannedBatch& batch);

}  // namespace zerotrain
