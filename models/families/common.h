// Settings that several families read alike.
#pragma once

#include "models/families/rope.h"

namespace zerotrain {

using ByLayer = std::function<bool(int64_t layer)>;

// Refuses attention that looks ahead, and settings for single layers.
void require_plain_decoder(const ModelConfig& config);

// Which layers `layer_types` gives this type in place of full_attention.
std::vector<bool> layers_of_type(const ModelConfig& config, int64_t layers, const std::string& type,
                                 const ByLayer& by_default);

// From `layer_types` where the config has that, and `sliding_window`.
void read_sliding_layers(const ModelConfig& config, Architecture& model, const ByLayer& by_default);

// From `attention_bias`, for all four projections.
void read_attention_bias(const ModelConfig& config, Architecture& model, bool fallback = false);

// Gives the queries and the keys their norms.
void normalize_heads(Architecture& model);

// As "mlp.experts", behind the router "mlp.gate". Also reads whether the routers' loss is on.
MoeSpec read_experts(const ModelConfig& config, Architecture& model, const std::string& width_key,
                     const std::string& chosen_key = "num_experts_per_tok");

float inverse_root(double value);

// The width of a head, where the config does not state it.
int64_t head_size_from(const ModelConfig& config, const std::string& heads_key, int64_t width,
                       int64_t heads);

}  // namespace zerotrain
