#pragma once

#include "core/aten.h"
#include "core/slice.h"
#include "models/architecture.h"
#include "models/split_plan.h"
#include "models/tuning_plan.h"
#include "zerotrain/block.h"

namespace zerotrain {

// The blocks that one tensor-parallel rank runs. They take the batches of token_batch.h.
Model build_language_model(const Architecture& architecture,
                           const TensorParallelism& parallelism = {}, const Tuning& tuning = {});

// A named tensor of the model, whole.
struct TensorSpec {
  std::string name;
  Shape shape;
  Initializer initializer;
  bool trainable = true;
};

// Every tensor once, in the order of first use.
std::vector<TensorSpec> tensors_of(const Model& model);

// How many of its elements each token is multiplied by.
int64_t elements_multiplied(const TensorSpec& tensor, const Architecture& architecture);

// What generation keeps of a sequence, on all tensor-parallel ranks together.
int64_t cache_bytes(const Architecture& architecture, const PlannedBatch& batch);

}  // namespace zerotrain
