// From a config to the engine's options, with every "auto" resolved.
#pragma once

#include "checkpoint/stored_model.h"
#include "data/batch_plan.h"
#include "models/split_plan.h"
#include "models/tuning_plan.h"
#include "runtime/config/config.h"
#include "runtime/engine/engine_core.h"

namespace zerotrain {

// For the job's rank `rank` of `ranks`.
TensorParallelism read_tensor_parallelism(Config& config, const std::string& model_type, int rank,
                                          int ranks);

// --freeze, the LoRA flags and --quantize-base, on top of any adapter that the model came with.
// They may untie its head.
Tuning read_tuning(Config& config, StoredModel& model, bool training);

// The tables that train these tokens' rows. A head that trains whole needs no help from either.
TokenRowIds rows_for(const std::vector<int64_t>& tokens, const LoraOptions& lora,
                     const Architecture& architecture);

// Derives whichever of micro-batch, accumulation and global batch are not given.
BatchShape read_batch_shape(Config& config, const GridPosition& grid, Log& log);

// All that inference needs. `width` is the model's hidden size.
EngineOptions read_engine_options(Config& config, const DeviceKind& device,
                                  const GridPosition& grid, int64_t width, Log& log);

// The "optimizer" section, with --lr and --weight-decay.
OptimizerOptions read_optimizer(Config& config, Log& log);

std::vector<std::string> optimizer_names();

// Adds the optimizer, the schedule, clipping, loss scaling and dropout.
void read_training_options(Config& config, std::optional<int64_t> total_steps,
                           EngineOptions& options, Log& log);

// Call once it is known whether a step has several micro-batches, and what there is room for.
void record_gradient_sums(Config& config, const ZeroOptions& zero, Log& log);

// A key that names a precision; nothing if it is undecided.
std::optional<DType> read_dtype(Config& config, const std::string& key);

}  // namespace zerotrain
