// What a training run makes of its model: checkpoints, and a Hugging Face folder or a PEFT adapter.
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/checkpoint_writer.h"
#include "runtime/setup.h"

namespace zerotrain {

// The base, with what is frozen marked, and any adapter. Reads --export-dtype.
ModelDescription describe_trained_model(const Setup& setup, Config& config);

// Makes generation from the model stop at this token too.
void add_stop_token(ModelDescription& model, int32_t id, const Architecture& architecture);

// These are collective.

// Frozen tensors are copied from the base's files, so they stay exact. Throws DivergenceError, and
// writes nothing, if a trained one is not finite.
void export_trained_model(const ModelDescription& description, const Setup& setup,
                          EngineCore& engine, Job& job, const Path& folder);

void save_checkpoint(CheckpointWriter& writer, const ModelDescription& description,
                     const Setup& setup, const EngineCore& engine, const DataProgress& data);
// What the checkpoint left frozen comes from the base.
void load_checkpoint(const Checkpoint& checkpoint, const Setup& setup, EngineCore& engine);

}  // namespace zerotrain
