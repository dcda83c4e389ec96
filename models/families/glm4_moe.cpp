#include "models/families/families.h"

namespace zerotrain {

Architecture glm4_moe(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408})"));
  Architecture model = llama_like(config);
  add_rope(model, with_rotated_fraction(rope_settings(config), "partial_rotary_factor", 0.5));
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.input_bias = config.flag("attention_bias", false);
  if (config.flag("use_qk_norm", false)) normalize_heads(model);
  add_deepseek_experts(config, model);
  return model;
}

Architecture glm4_moe_lite(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 64,
    "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "routed_scaling_factor": 1.8})"));
  Architecture model = with_latent_attention(config);
  const Json& types = config.value("mlp_layer_types");
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != model.depth()))
    config.reject("mlp_layer_types", formatted("it must list the {} layers' types", model.depth()));
  if (types.is_null()) config.require("first_k_dense_replace", 1);
  add_deepseek_experts(config, model, [&](int64_t layer) {
    return types.is_null() ? layer > 0 : types[layer] == "sparse";
  });
  return model;
}

}  // namespace zerotrain
