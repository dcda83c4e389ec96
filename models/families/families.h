// One function for each model family; architecture.cpp lists them by `model_type`. Defaults are
// those of the family's config class in transformers.
#pragma once

#include <functional>

#include "models/rope.h"

namespace zerotrain {

Architecture gemma2(const ModelConfig& given);
Architecture gemma3(const ModelConfig& given);
Architecture gpt2(const ModelConfig& config);
Architecture gpt_neox(const ModelConfig& config);
Architecture gptj(const ModelConfig& config);
Architecture llama(const ModelConfig& config);
Architecture mistral(const ModelConfig& given);
Architecture phi3(const ModelConfig& given);
Architecture qwen2(const ModelConfig& given);
Architecture qwen3(const ModelConfig& given);

// What Llama's descendants share. It has no biases, and leaves the rotary positions to its caller.
Architecture llama_like(const ModelConfig& config);
// The sizes and settings under GPT-2's keys, which GPT-J has too.
Architecture gpt2_like(const ModelConfig& config);
// What Gemma 2 and 3 share.
Architecture gemma_like(const ModelConfig& config);

// From `layer_types` where the config has that, and `sliding_window`.
void read_sliding_layers(const ModelConfig& config, Architecture& model,
                         const std::function<bool(int64_t layer)>& slides_by_default);

float inverse_root(double value);

// The width of a head, where the config does not state it.
int64_t head_size_from(const ModelConfig& config, const std::string& heads_key,
                       const Architecture& model);

}  // namespace zerotrain
