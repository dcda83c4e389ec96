#include "models/families/families.h"

namespace zerotrain {

Architecture olmo3(const ModelConfig& given) {
  const ModelConfig config =
      given.with_defaults({{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}, {"sliding_window", 4096}});
  Architecture model = llama_like(config);
  read_attention_bias(config, model);
  normalize_across_heads(model);
  for (LayerSpec& layer : model.layers) {
    mixer_of(layer).input_norm = feed_forward_of(layer).input_norm = "";
    mixer_of(layer).output_norm = "post_attention_layernorm";
    feed_forward_of(layer).output_norm = "post_feedforward_layernorm";
  }
  read_sliding_layers(config, model, [](int64_t layer) { return (layer + 1) % 4 != 0; });
  const double theta = config.positive("rope_theta", 5e5);
  read_rope_by_layer_type(config, model, theta, theta);
  return model;
}

}  // namespace zerotrain
