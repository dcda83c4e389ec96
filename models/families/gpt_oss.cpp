#include "models/families/families.h"

namespace zerotrain {

Architecture gpt_oss(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072, "num_experts": 128, "num_experts_per_tok": 4,
    "rope_theta": 150000, "rope_parameters": {
      "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
    }})"));
  config.require("swiglu_limit", kClampedLimit);
  Architecture model = llama_like(config);
  add_rope(model, rope_settings(config));
  read_attention_bias(config, model, true);
  read_sliding_layers(config, model, [](int64_t layer) { return layer % 2 == 0; });
  for (AttentionSpec& attention : all<AttentionSpec>(model)) attention.sinks = "self_attn.sinks";

  MoeSpec experts = read_experts(config, model, "intermediate_size");
  experts.router = "mlp.router";
  experts.activation = Activation::kClamped;
  experts.bias = true;
  experts.layout = WeightLayout::kInOut;
  experts.interleaved = true;
  for (LayerSpec& layer : model.layers) feed_forward_of(layer).kind = experts;
  return model;
}

}  // namespace zerotrain
