#include "models/families/families.h"

namespace zerotrain {

Architecture llama_like(const ModelConfig& config) {
  Architecture model;
  model.names = {.base = "model.",
                 .embedding = "model.embed_tokens",
                 .layers = "model.layers",
                 .attention_norm = "input_layernorm",
                 .query_key_value = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                 .attention_output = "self_attn.o_proj",
                 .mlp_norm = "post_attention_layernorm",
                 .mlp_input = {"mlp.gate_proj", "mlp.up_proj"},
                 .mlp_output = "mlp.down_proj",
                 .final_norm = "model.norm"};
  model.vocabulary = config.size("vocab_size");
  model.width = config.size_up_to(kLargestWidth, "hidden_size");
  model.layers = config.size_up_to(kMostLayers, "num_hidden_layers");
  model.heads = config.size_up_to(kMostHeads, "num_attention_heads");
  model.kv_heads = config.size("num_key_value_heads", model.heads);
  if (model.heads % model.kv_heads != 0) {
    config.reject("num_key_value_heads", formatted("it must divide the {} heads", model.heads));
  }
  model.head_size = config.has("head_dim") ? config.size_up_to(kLargestHead, "head_dim")
                                           : head_size_from(config, "num_attention_heads", model);
  model.mlp_width = config.size("intermediate_size");
  model.max_positions = config.size("max_position_embeddings", 2048);

  model.norm_epsilon = config.number("rms_norm_eps", 1e-6);
  model.activation = config.activation("hidden_act", "silu");
  model.gated_mlp = true;
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.attention.scale = inverse_root(static_cast<double>(model.head_size));
  for (const int32_t id : config.token_ids("pad_token_id")) {
    model.padding_id = id < 0 ? id + model.vocabulary : id;  // as torch.nn.Embedding reads it
  }

  model.initial_deviation = config.number("initializer_range", 0.02);
  model.initial_output_deviation = model.initial_deviation;
  model.dropout.attention = config.dropout("attention_dropout");
  return model;
}

Architecture llama(const ModelConfig& config) {
  Architecture model = llama_like(config);
  add_rotary(model, rope_settings(config));
  model.query_key_value_bias = config.flag("attention_bias", false);
  model.attention_output_bias = model.query_key_value_bias;
  model.mlp_bias = config.flag("mlp_bias", false);
  return model;
}

}  // namespace zerotrain
