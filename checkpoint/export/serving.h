// What to tell a user whose export is meant for an inference server.
#pragma once

#include "checkpoint/pretrained/model_description.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// Throws InputError if `output` is named like a GGUF file, since it would become a folder.
void refuse_gguf(const Path& output);

// If `exported` is an adapter that vLLM or llama.cpp would refuse or misread, says how to merge it.
void advise_on_serving(const ModelDescription& exported, const Path& folder, Log& log);

}  // namespace zerotrain
