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

void normalize_across_heads(Architecture& model) {
  normalize_heads(model);
  for (AttentionSpec& attention : all<AttentionSpec>(model)) attention.norms_span_heads = true;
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

MoeSpec read_sigmoid_experts(const ModelConfig& config, Architecture& model) {
  config.require("scoring_func", "sigmoid");
  config.require("topk_method", "noaux_tc");
  const int64_t count = config.size_up_to(kMostExperts, "n_routed_experts");
  MoeSpec experts =
      read_experts(config.with({{"num_local_experts", count}}), model, "moe_intermediate_size");
  const int64_t groups = config.size("n_group", 1);
  if (count % groups != 0 || (groups > 1 && count / groups < 2))
    config.reject("n_group",
                  formatted("it must divide the {} experts into groups of two or more", count));
  const int64_t top_groups = config.size_up_to(groups, "topk_group", 1);
  if (top_groups * (count / groups) < experts.top_k)
    config.reject("topk_group",
                  formatted("those groups must hold a token's {} experts", experts.top_k));
  experts.sigmoid = {groups, top_groups, config.positive("routed_scaling_factor", 1)};
  experts.renormalizes = config.flag("norm_topk_prob", true);
  experts.choice_bias = "mlp.gate.e_score_correction_bias";
  model.names.saves_each_expert = true;
  return experts;
}

MlpSpec moved_to(const std::string& module, MlpSpec mlp) {
  const auto move = [&](std::string& name) { name.replace(0, name.rfind('.'), module); };
  std::ranges::for_each(mlp.input_modules, move);
  move(mlp.output_module);
  return mlp;
}

void read_rope_by_layer_type(const ModelConfig& config, Architecture& model, double full_theta,
                             double sliding_theta) {
  const ModelConfig by_type = config.section("rope_parameters");
  add_rope(model, {config,
                   config.has("rope_scaling") ? config.section("rope_scaling")
                                              : by_type.section("full_attention"),
                   full_theta});
  add_rope(model, {config, by_type.section("sliding_attention"), sliding_theta});
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.rope = attention.slides() ? 1 : 0;
}

float inverse_root(double value) { return static_cast<float>(1 / std::sqrt(value)); }

int64_t head_size_from(const ModelConfig& config, const std::string& heads_key, int64_t hidden_size,
                       int64_t heads) {
  if (hidden_size % heads != 0)
    config.reject(heads_key, formatted("it must divide the hidden size {}", hidden_size));
  return hidden_size / heads;
}

}  // namespace zerotrain
