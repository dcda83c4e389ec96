#include "models/families/common.h"

#include <cmath>

namespace zerotrain {

void require_plain_decoder(const ModelConfig& config) {
  config.require("per_layer_config", nullptr);
  config.require("use_bidirectional_attention", false);
  config.require("is_causal", true);
}

std::vector<bool> layers_of_type(const ModelConfig& config, int64_t layers, const std::string& type,
                                 const ByLayer& by_default) {
  const Json& types = config.value("layer_types");
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != layers))
    config.reject("layer_types", formatted("it must list the {} layers' types", layers));
  std::vector<bool> are_of_type;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (!types.is_null() && types[layer] != type && types[layer] != "full_attention")
      config.reject("layer_types", formatted("zerotrain implements full_attention and {}", type));
    are_of_type.push_back(types.is_null() ? by_default(layer) : types[layer] == type);
  }
  return are_of_type;
}

void read_sliding_layers(const ModelConfig& config, Architecture& model,
                         const ByLayer& by_default) {
  const std::vector<bool> slides =
      layers_of_type(config, model.depth(), "sliding_attention", by_default);
  for (size_t layer = 0; AttentionSpec& attention : all<AttentionSpec>(model)) {
    if (slides[layer++]) attention.scores.window = config.size("sliding_window");
  }
}

void read_attention_bias(const ModelConfig& config, Architecture& model, bool fallback) {
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.input_bias = attention.output_bias = config.flag("attention_bias", fallback);
}

void normalize_heads(Architecture& model) {
  for (AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.query_norm = "self_attn.q_norm";
    attention.key_norm = "self_attn.k_norm";
  }
}

MoeSpec read_experts(const ModelConfig& config, Architecture& model, const std::string& size_key,
                     const std::string& top_k_key) {
  if (config.flag("output_router_logits", false))
    model.balancing_weight = config.number("router_aux_loss_coef", 0.001);
  const int64_t count = config.size_up_to(
      kMostExperts, config.has("num_local_experts") ? "num_local_experts" : "num_experts");
  return {.module = "mlp.experts",
          .router = "mlp.gate",
          .count = count,
          .top_k = config.size_up_to(count, top_k_key),
          .intermediate_size = config.size(size_key),
          .activation = all<MlpSpec>(model).at(0).get().activation};
}

float inverse_root(double value) { return static_cast<float>(1 / std::sqrt(value)); }

int64_t head_size_from(const ModelConfig& config, const std::string& heads_key, int64_t hidden_size,
                       int64_t heads) {
  if (hidden_size % heads != 0)
    config.reject(heads_key, formatted("it must divide the hidden size {}", hidden_size));
  return hidden_size / heads;
}

}  // namespace zerotrain
