#include <cmath>

#include "models/families/families.h"

namespace zerotrain {

Architecture gemma_like(const ModelConfig& config) {
  Architecture model = llama_like(config.with_defaults({{"vocab_size", 256000},
                                                        {"hidden_size", 2304},
                                                        {"intermediate_size", 9216},
                                                        {"num_hidden_layers", 26},
                                                        {"num_attention_heads", 8},
                                                        {"num_key_value_heads", 4},
                                                        {"head_dim", 256},
                                                        {"tie_word_embeddings", true},
                                                        {"pad_token_id", 0}}));
  for (LayerSpec& layer : model.layers) {
    mixer_of(layer).output_norm = "post_attention_layernorm";
    feed_forward_of(layer).input_norm = "pre_feedforward_layernorm";
    feed_forward_of(layer).output_norm = "post_feedforward_layernorm";
  }
  // Gemma's `hidden_act` is a leftover that transformers does not read.
  for (MlpSpec& mlp : all<MlpSpec>(model))
    mlp.activation = config.activation("hidden_activation", "gelu_pytorch_tanh");
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.scores.scale = inverse_root(config.positive("query_pre_attn_scalar", 256));
  read_attention_bias(config, model);
  model.norm_weight_offset = 1;
  model.embedding_scale = std::sqrt(model.hidden_size);
  model.logit_softcap = config.number("final_logit_softcapping", 0);
  return model;
}

Architecture gemma2(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"max_position_embeddings", 8192},
                                                  {"sliding_window", 4096},
                                                  {"attn_logit_softcapping", 50},
                                                  {"final_logit_softcapping", 30}});
  Architecture model = gemma_like(config);
  add_rope(model, rope_settings(config));
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.scores.softcap = static_cast<float>(config.number("attn_logit_softcapping", 0));
  read_sliding_layers(config, model, [](int64_t layer) { return layer % 2 == 0; });
  return model;
}

}  // namespace zerotrain
