#include <cmath>

#include "models/families/families.h"

namespace zerotrain {
namespace {

AttentionSpec::Latent read_latent(const ModelConfig& config) {
  const bool has_query_latent = config.has("q_lora_rank");
  return {.query_module = has_query_latent ? "self_attn.q_a_proj" : "",
          .query_norm = "self_attn.q_a_layernorm",
          .kv_module = "self_attn.kv_a_proj_with_mqa",
          .kv_norm = "self_attn.kv_a_layernorm",
          .norm_epsilon = 1e-6,  // transformers does not give these norms the config's
          .query_rank = has_query_latent ? config.size_up_to(kLargestHiddenSize, "q_lora_rank") : 0,
          .kv_rank = config.size_up_to(kLargestHiddenSize, "kv_lora_rank"),
          .plain_size = config.size_up_to(kLargestHead, "qk_nope_head_dim"),
          .rotated_size = config.size_up_to(kLargestHead, "qk_rope_head_dim"),
          .value_size = config.size_up_to(kLargestHead, "v_head_dim")};
}

// YaRN's `mscale_all_dim` sharpens all of a score, and not only its rotated part.
double sharpening_of(const RopeSettings& rope) {
  if (rope.type == "default") return 1;
  const double factor = std::max(rope.scaling.positive("factor"), 1.0);
  return std::pow(1 + 0.1 * rope.scaling.number("mscale_all_dim", 0) * std::log(factor), 2);
}

}  // namespace

Architecture with_latent_attention(const ModelConfig& config) {
  const AttentionSpec::Latent latent = read_latent(config);
  config.require("num_key_value_heads", config.value("num_attention_heads"));
  Architecture model = llama_like(config.with({{"head_dim", latent.rotated_size}}));
  const RopeSettings rope = rope_settings(config);
  add_rope(model, rope);
  read_attention_bias(config, model);
  const int64_t key_size = latent.plain_size + latent.rotated_size;
  for (AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.inputs = AttentionSpec::Inputs::kLatent;
    attention.latent = latent;
    attention.input_modules = {latent.query_rank > 0 ? "self_attn.q_b_proj" : "self_attn.q_proj",
                               "self_attn.kv_b_proj"};
    attention.head_size = std::max(key_size, latent.value_size);
    attention.rotates_neighbours = config.flag("rope_interleave", true);
    attention.scores.scale = static_cast<float>(sharpening_of(rope) / std::sqrt(key_size));
  }
  model.names.peft_targets = {latent.query_rank > 0 ? "q_b_proj" : "q_proj", "kv_b_proj"};
  return model;
}

void add_deepseek_experts(const ModelConfig& config, Architecture& model,
                          const ByLayer& is_sparse) {
  SharedExpertSpec both{read_sigmoid_experts(config, model),
                        moved_to("mlp.shared_experts", all<MlpSpec>(model).at(0))};
  both.mlp.intermediate_size =
      both.experts.intermediate_size * config.size_up_to(kMostExperts, "n_shared_experts", 1);
  const double dense_layers = config.number("first_k_dense_replace", 1);
  config.require("moe_layer_freq", 1);
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    if (is_sparse ? is_sparse(layer) : static_cast<double>(layer) >= dense_layers)
      feed_forward_of(model.layers[layer]).kind = both;
  }
}

Architecture deepseek_v3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
    "routed_scaling_factor": 2.5, "first_k_dense_replace": 3})"));
  Architecture model = with_latent_attention(config);
  add_deepseek_experts(config, model);
  return model;
}

}  // namespace zerotrain
