// From settings to the plain options of the layers below. Each of these fills in the "auto"s and
// defaults that it goes by, so that the config that it leaves behind is the record of the run.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "data/batching/batch_plan.h"
#include "engine/engine_core.h"
#include "models/parallel/tensor_parallel_plan.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

// For the job's rank `rank` of `ranks`.
TensorParallelism decide_parallelism(RunConfig& config, const std::string& model_type, int rank,
                                     int ranks);

// --freeze, the LoRA flags and --quantize-base, on top of any adapter that the model came with.
// They may untie its head.
Tuning decide_tuning(RunConfig& config, StoredModel& model, bool training);

// Throws InputError if the rows of tokens that were added would stay as they start.
void check_new_rows_train(const RunConfig& config, const StoredModel& stored, const Model& model,
                          const Tuning& tuning);

// Call it before `decide_tuning`, since it may turn off dropout and the MoE load-balancing loss.
ObjectiveOptions decide_objective(RunConfig& config, StoredModel& model);

// The tables that train the rows of these tokens, and of those that were added to the model. A head
// that trains whole needs no help from either.
TokenRowIds rows_for(std::vector<int64_t> tokens, const LoraOptions& lora,
                     const StoredModel& model);

// Derives whichever of micro-batch, accumulation and global batch are not given.
BatchShape decide_batch(RunConfig& config, const MeshPosition& position, Log& log);

// "auto" is the device's fastest type that is no coarser than that of the model, if it has one.
DType decide_precision(RunConfig& config, const DeviceKind& device, Log& log,
                       std::optional<DType> of_model = std::nullopt);

// Without an optimizer, for inference. `width` is the model's hidden size.
ZeroOptions decide_zero(RunConfig& config, DType dtype, const MeshPosition& position, int64_t width,
                        const std::optional<OptimizerOptions>& optimizer, Log& log);

Recompute decide_recompute(RunConfig& config, Log& log);

// Once it is known whether a step has several micro-batches, and what there is room for.
void record_gradient_sums(RunConfig& config, const ZeroOptions& zero, Log& log);

OptimizerOptions decide_optimizer(RunConfig& config);

// After the optimizer. `total_steps` is what "auto" means.
Schedule decide_schedule(RunConfig& config, std::optional<int64_t> total_steps, Log& log);

LossScaleOptions decide_loss_scale(RunConfig& config, DType dtype);

}  // namespace zerotrain
