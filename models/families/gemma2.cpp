#include <cmath>

#include "models/families/families.h"

namespace zerotrain {

Architecture gemma_like(const ModelConfig& config) {
  // Gemma's `hidden_act` is a leftover that transformers does not read.
  Architecture model = llama_like(config.with_defaults({{"head_dim", 256},
                                                        {"num_key_value_heads", 4},
                                                        {"tie_word_embeddings", true},
                                                        {"pad_token_id", 0}}));
  model.activation = config.activation("hidden_activation", "gelu_pytorch_tanh");
  model.names.attention_output_norm = "post_attention_layernorm";
  model.names.mlp_norm = "pre_feedforward_layernorm";
  model.names.mlp_output_norm = "post_feedforward_layernorm";
  model.norm_weight_offset = 1;
  model.embedding_scale = std::sqrt(model.width);
  model.query_key_value_bias = model.attention_output_bias = config.flag("attention_bias", false);
  model.attention.scale = inverse_root(config.positive("query_pre_attn_scalar", 256));
  model.logit_cap = config.number("final_logit_softcapping", 0);
  return model;
}

Architecture gemma2(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"max_position_embeddings", 8192},
                                                  {"sliding_window", 4096},
                                                  {"attn_logit_softcapping", 50},
                                                  {"final_logit_softcapping", 30}});
  Architecture model = gemma_like(config);
  add_rotary(model, rope_settings(config));
  model.attention.cap = static_cast<float>(config.number("attn_logit_softcapping", 0));
  read_sliding_layers(config, model, [](int64_t layer) { return layer % 2 == 0; });
  return model;
}

}  // namespace zerotrain
