// One function for each model family; architecture.cpp lists them by `model_type`. Defaults are
// those of the family's config class in transformers.
#pragma once

#include "models/model_config.h"

namespace zerotrain {

Architecture gpt2(const ModelConfig& config);
Architecture llama(const ModelConfig& config);
Architecture qwen2(const ModelConfig& config);

// What Llama's descendants share. It has no biases.
Architecture llama_like(const ModelConfig& config);

// The width of a head, where the config does not state it.
int64_t head_size_from(const ModelConfig& config, const std::string& heads_key,
                       const Architecture& model);

}  // namespace zerotrain
