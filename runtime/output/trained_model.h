// Writes a training run's model: as checkpoints, and as a Hugging Face folder or a PEFT adapter.
#pragma once

#include "checkpoint/saving/checkpoint.h"
#include "checkpoint/saving/checkpoint_writer.h"
#include "runtime/setup/run_plan.h"

namespace zerotrain {

// Describes the base model, with its frozen tensors marked, and the adapter if there is one.
ModelDescription describe_trained_model(const Placement& placement);

// A base model has not learnt the tokens of a chat template, and LoRA alone cannot teach it to
// generate them. If the chats end their turns with a token that the base does not stop at, this
// returns the added tokens that occur in the data, except the base's own start and stop tokens.
std::vector<int64_t> unlearnt_tokens(const StoredModel& model, const Dataset& dataset);

// Returns what the export holds: the adapter if there is one, and otherwise the whole model.
ModelDescription exported_part(const ModelDescription& description, const Placement& placement,
                               int64_t longest_sample = INT64_MAX);

// Throws DivergenceError if steps were taken and none of them changed the weights.
void check_some_step_counted(const EngineProgress& progress);

// Frozen tensors are copied from the base's files, so they stay exact. Throws DivergenceError, and
// writes nothing, if a trained tensor is not finite. Collective.
void export_trained_model(
    const ModelDescription& exported, const RunPlan& plan, EngineCore& engine, Job& job,
    const Path& folder, Log& log, const std::function<void()>& free_disk_space = [] {},
    const std::function<bool()>& is_asked_to_stop = [] { return false; });

// Hands this rank's shards and the run's progress to `writer`. Collective.
void save_checkpoint(CheckpointWriter& writer, const ModelDescription& description,
                     const RunPlan& plan, const EngineCore& engine, DataProgress data);

}  // namespace zerotrain
