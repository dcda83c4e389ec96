// Turns settings into the plain options of the layers below. Each function writes the "auto" values
// and defaults that it used back into the config, so that the config becomes the run's record.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "data/batching/batch_plan.h"
#include "engine/engine_core.h"
#include "models/parallel/parallelism.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

// The part of `model` that rank `rank` of `ranks` has. Throws InputError for an impossible grid.
Parallelism decide_parallelism(RunConfig& config, const Architecture& model, int rank, int ranks,
                               Log& log);

// Throws InputError unless --fp8 can have an effect. Notes how much of the model it leaves out.
void check_fp8(const RunConfig& config, const DeviceKind& device, DType dtype, const Model& model,
               Log& log);

// Applies --freeze, the LoRA flags, --quantize-base and --fp8, on top of any adapter that the model
// came with. The LoRA flags may untie the model's head from its embedding.
Tuning decide_tuning(RunConfig& config, StoredModel& model, bool training);

// Throws InputError if the embedding rows or head rows of added tokens would not be trained.
void check_new_rows_train(const RunConfig& config, const StoredModel& stored, const Model& model,
                          const Tuning& tuning);

// Call it before `decide_tuning`, since it may turn off dropout and the MoE load-balancing loss.
ObjectiveOptions decide_objective(RunConfig& config, StoredModel& model, bool training, Log& log);

// Which rows of the embedding and the head to train, for `tokens` and the tokens that were added to
// the model. The result is empty if the whole head trains.
TokenRowIds rows_for(std::vector<int64_t> tokens, const LoraOptions& lora,
                     const StoredModel& model);

// Derives whichever of micro-batch, accumulation and global batch are not given.
BatchShape decide_batch(RunConfig& config, const MeshPosition& position, Log& log);

// The compute dtype. "auto" is the device's fastest dtype that is at least as precise as
// `of_model`.
DType decide_precision(RunConfig& config, const DeviceKind& device, Log& log,
                       std::optional<DType> of_model = std::nullopt);

// The ZeRO options. `optimizer` is empty for inference.
ZeroOptions decide_zero(RunConfig& config, DType dtype, const MeshPosition& position,
                        int64_t hidden_size, const std::optional<OptimizerOptions>& optimizer,
                        Log& log);

Recompute decide_recompute(RunConfig& config, Log& log);

// Records the gradient accumulation dtype in the config. Call it once the planner knows whether a
// step has several passes, and whether fp32 accumulation fits.
void record_accumulation_dtype(RunConfig& config, const ZeroOptions& zero, Log& log);

OptimizerOptions decide_optimizer(RunConfig& config);

// Call it after `decide_optimizer`. `total_steps` is the run's length, which "auto" stands for.
Schedule decide_schedule(RunConfig& config, std::optional<int64_t> total_steps, Log& log);

LossScaleOptions decide_loss_scale(RunConfig& config, DType dtype);

}  // namespace zerotrain
