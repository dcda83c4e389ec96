#include "models/families/families.h"

namespace zerotrain {

Architecture gemma3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(
      {{"vocab_size", 262208}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  config.require("attn_logit_softcapping", nullptr);
  Architecture model = gemma_like(config);
  normalize_heads(model);

  const ModelConfig by_type = config.section("rope_parameters");
  add_rope(model, {config,
                   config.has("rope_scaling") ? config.section("rope_scaling")
                                              : by_type.section("full_attention"),
                   config.positive("rope_theta", 1e6)});
  add_rope(model, {config, by_type.section("sliding_attention"),
                   config.positive("rope_local_base_freq", 1e4)});
  const int64_t period = config.size("sliding_window_pattern", 6);
  read_sliding_layers(config, model, [=](int64_t layer) { return (layer + 1) % period != 0; });
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.rope = attention.slides() ? 1 : 0;
  return model;
}

}  // namespace zerotrain
