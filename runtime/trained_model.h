// What a training run makes of its model: a Hugging Face folder, or a PEFT adapter.
#pragma once

#include "runtime/setup.h"

namespace zerotrain {

// The base, with what is frozen marked, and any adapter. Reads --export-dtype.
ModelDescription describe_trained_model(const Setup& setup, Config& config);

// Makes generation from the model stop at this token too.
void add_stop_token(ModelDescription& model, int32_t id, const Architecture& architecture);

// Writes it under the run's output folder, and returns where. Frozen tensors are copied from the
// base's files, so they stay exact. Collective.
Path export_trained_model(const ModelDescription& description, const Setup& setup, Engine& engine,
                          Job& job, const Path& output);

}  // namespace zerotrain
