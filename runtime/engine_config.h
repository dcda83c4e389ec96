// From a config to the engine's options, with every "auto" resolved.
#pragma once

#include "data/batch_plan.h"
#include "models/split_plan.h"
#include "models/tuning_plan.h"
#include "runtime/config.h"
#include "runtime/engine_core.h"

namespace zerotrain {

// For the job's rank `rank` of `ranks`.
TensorParallelism read_tensor_parallelism(Config& config, const std::string& model_type, int rank,
                                          int ranks);

// --freeze, the LoRA flags and --quantize-base. `adapter` is the one that the model came with, if
// any.
Tuning read_tuning(Config& config, const std::optional<LoraOptions>& adapter, bool training);

// Derives whichever of micro-batch, accumulation and global batch are not given.
BatchShape read_batch_shape(Config& config, const GridPosition& grid, Log& log);

// All that inference needs. `width` is the model's hidden size.
EngineOptions read_engine_options(Config& config, const DeviceKind& device, int tensor_size,
                                  int64_t width, Log& log);

// The "optimizer" section, with --lr and --weight-decay.
OptimizerOptions read_optimizer(Config& config, Log& log);

// Adds the optimizer, the schedule, clipping and loss scaling.
void read_training_options(Config& config, std::optional<int64_t> total_steps,
                           EngineOptions& options, Log& log);

// A key that names a precision; nothing if it is undecided.
std::optional<DType> read_dtype(Config& config, const std::string& key);

}  // namespace zerotrain
