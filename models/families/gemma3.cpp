#include "models/families/families.h"

namespace zerotrain {

Architecture gemma3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(
      {{"vocab_size", 262208}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  config.require("attn_logit_softcapping", nullptr);
  Architecture model = gemma_like(config);
  normalize_heads(model);
  const int64_t period = config.size("sliding_window_pattern", 6);
  read_sliding_layers(config, model, [=](int64_t layer) { return (layer + 1) % period != 0; });
  read_rope_by_layer_type(config, model, config.positive("rope_theta", 1e6),
                          config.positive("rope_local_base_freq", 1e4));
  return model;
}

}  // namespace zerotrain
