// What a training run makes of its model: checkpoints, and a Hugging Face folder or a PEFT adapter.
#pragma once

#include "checkpoint/saving/checkpoint.h"
#include "checkpoint/saving/checkpoint_writer.h"
#include "runtime/setup/run_plan.h"

namespace zerotrain {

// The base, with what is frozen marked, and any adapter.
ModelDescription describe_trained_model(const Placement& placement);

// A base model has not learnt the tokens of a chat template, and LoRA alone cannot teach it to say
// them. If the chats end their turns with a token that the base does not stop at, these are the
// data's added tokens, but for the base's own start and end.
std::vector<int64_t> unlearnt_tokens(const StoredModel& model, const Dataset& dataset);

// The adapter, if there is one, and otherwise all of it.
ModelDescription exported_part(const ModelDescription& description, const Placement& placement,
                               int64_t longest_sample = INT64_MAX);

// Throws DivergenceError if steps were taken and none of them changed the weights.
void check_some_step_counted(const EngineProgress& progress);

// These are collective.

// Frozen tensors are copied from the base's files, so they stay exact. Throws DivergenceError, and
// writes nothing, if a trained one is not finite.
void export_trained_model(
    const ModelDescription& exported, const RunPlan& plan, EngineCore& engine, Job& job,
    const Path& folder, Log& log, const std::function<void()>& make_room = [] {},
    const std::function<bool()>& is_asked_to_stop = [] { return false; });

void save_checkpoint(CheckpointWriter& writer, const ModelDescription& description,
                     const RunPlan& plan, const EngineCore& engine, DataProgress data);

}  // namespace zerotrain
