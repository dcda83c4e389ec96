#include "models/families/families.h"

namespace zerotrain {

Architecture phi3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"max_position_embeddings", 4096},
                                                  {"original_max_position_embeddings", 4096},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"pad_token_id", 32000}});
  Architecture model = llama_like(config);
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.input_modules = {"self_attn.qkv_proj"};
  for (MlpSpec& mlp : all<MlpSpec>(model)) mlp.input_modules = {"mlp.gate_up_proj"};
  RopeSettings rope = with_rotated_fraction(rope_settings(config), "partial_rotary_factor", 1);
  if (rope.type == "su" || rope.type == "yarn") rope.type = "longrope";  // its earlier names
  add_rope(model, rope);
  read_sliding_layers(config, model,
                      [&](int64_t /*layer*/) { return config.has("sliding_window"); });
  model.dropout.residual = config.dropout("resid_pdrop");  // transformers ignores embd_pdrop
  model.names.peft_targets = {"qkv_proj"};
  return model;
}

}  // namespace zerotrain
