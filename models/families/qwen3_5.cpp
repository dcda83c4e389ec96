#include "models/families/families.h"

namespace zerotrain {
namespace {

LinearAttentionSpec read_delta_net(const ModelConfig& config) {
  const RecurrentHeads heads{config.size_up_to(kMostHeads, "linear_num_key_heads", 16),
                             config.size_up_to(kMostHeads, "linear_num_value_heads", 32),
                             config.size_up_to(kLargestHead, "linear_key_head_dim", 128),
                             config.size_up_to(kLargestHead, "linear_value_head_dim", 128)};
  if (heads.value_heads % heads.key_heads != 0)
    config.reject("linear_num_key_heads",
                  formatted("it must divide the {} value heads", heads.value_heads));
  return {"linear_attn", heads, config.size_up_to(kLargestKernelSize, "linear_conv_kernel_dim", 4),
          config.activation("hidden_act", "silu")};
}

}  // namespace

Architecture qwen3_5(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(
      {{"head_dim", 256}, {"num_key_value_heads", 4}, {"max_position_embeddings", 32768}});
  config.require("attn_output_gate", true);
  Architecture model = llama_like(config);
  model.names.stored_as = {{"model.", "model.language_model."}};
  model.norm_weight_offset = 1;
  add_rope(model, with_rotated_fraction(rope_settings(config), "partial_rotary_factor", 0.25));
  normalize_heads(model);
  read_attention_bias(config, model);
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.inputs = AttentionSpec::Inputs::kGatedQueries;

  const int64_t period = config.size("full_attention_interval", 4);
  const std::vector<bool> is_linear =
      layers_of_type(config, model.depth(), "linear_attention",
                     [=](int64_t layer) { return (layer + 1) % period != 0; });
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    if (is_linear[layer]) mixer_of(model.layers[layer]).kind = read_delta_net(config);
  }
  return model;
}

Architecture qwen3_5_moe(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"num_key_value_heads", 2},
                                                  {"num_experts", 256},
                                                  {"num_experts_per_tok", 8},
                                                  {"moe_intermediate_size", 512}});
  Architecture model = qwen3_5(
      config.with({{"intermediate_size", config.size("shared_expert_intermediate_size", 512)}}));
  model.names.saves_each_expert = true;
  const SharedExpertSpec both{read_experts(config, model, "moe_intermediate_size"),
                              moved_to("mlp.shared_expert", all<MlpSpec>(model).at(0)),
                              "mlp.shared_expert_gate"};
  for (LayerSpec& layer : model.layers) feed_forward_of(layer).kind = both;
  return model;
}

}  // namespace zerotrain
