// The settings that say where state lives and what is recomputed.
#pragma once

#include "runtime/config/config.h"
#include "runtime/engine/engine_core.h"

namespace zerotrain {

constexpr const char* kOffloadOptimizer = "zero_optimization.offload_optimizer";
constexpr const char* kOffloadParam = "zero_optimization.offload_param";
constexpr const char* kSumDtype = "data_types.grad_accum_dtype";
constexpr const char* kCpuCheckpointing = "activation_checkpointing.cpu_checkpointing";

// "none", "cpu" or "nvme".
const char* offload_device_name(Memory memory);

void read_weight_placement(Config& config, ZeroOptions& zero, Log& log);

// Makes them options for training: the optimizer's place and precision, the weights that stay
// gathered, and recomputation.
void read_training_placement(Config& config, EngineOptions& options, Log& log);

}  // namespace zerotrain
