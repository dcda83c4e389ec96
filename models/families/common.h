// Settings that several families read alike.
#pragma once

#include "models/families/rope.h"

namespace zerotrain {

using ByLayer = std::function<bool(int64_t layer)>;

// Refuses bidirectional attention and per-layer settings.
void require_plain_decoder(const ModelConfig& config);

// For each layer, whether `layer_types` gives it `type` in place of full_attention. Without that
// key, `by_default` decides.
std::vector<bool> layers_of_type(const ModelConfig& config, int64_t layers, const std::string& type,
                                 const ByLayer& by_default);

// Gives `sliding_window` to the layers that `layer_types`, or else `by_default`, selects.
void read_sliding_layers(const ModelConfig& config, Architecture& model, const ByLayer& by_default);

// Applies `attention_bias` to all four of attention's projections.
void read_attention_bias(const ModelConfig& config, Architecture& model, bool fallback = false);

// Gives the queries and the keys their norms.
void normalize_heads(Architecture& model);
// The same, with norms that each take all of a token's heads as one.
void normalize_across_heads(Architecture& model);

// Reads an MoE whose experts are "mlp.experts" and whose router is "mlp.gate". Also sets the
// model's load-balancing coefficient.
MoeSpec read_experts(const ModelConfig& config, Architecture& model, const std::string& size_key,
                     const std::string& top_k_key = "num_experts_per_tok");

// The same for DeepSeek-V3's sigmoid routing, under its keys.
MoeSpec read_sigmoid_experts(const ModelConfig& config, Architecture& model);

// The MLP, with its projections inside another module.
MlpSpec moved_to(const std::string& module, MlpSpec mlp);

// Gives the sliding layers the second RoPE, and reads both as transformers 4 or 5 wrote them.
// Only the full-attention layers' is scaled.
void read_rope_by_layer_type(const ModelConfig& config, Architecture& model, double full_theta,
                             double sliding_theta);

float inverse_root(double value);

// The head size, for a config that does not state it.
int64_t head_size_from(const ModelConfig& config, const std::string& heads_key, int64_t hidden_size,
                       int64_t heads);

}  // namespace zerotrain
