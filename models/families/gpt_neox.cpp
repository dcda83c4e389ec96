#include "models/families/families.h"

namespace zerotrain {

Architecture gpt_neox(const ModelConfig& config) {
  Architecture model;
  model.names = {.base = "gpt_neox.",
                 .embedding = "gpt_neox.embed_in",
                 .layers = "gpt_neox.layers",
                 .attention_norm = "input_layernorm",
                 .query_key_value = {"attention.query_key_value"},
                 .attention_output = "attention.dense",
                 .mlp_norm = "post_attention_layernorm",
                 .mlp_input = {"mlp.dense_h_to_4h"},
                 .mlp_output = "mlp.dense_4h_to_h",
                 .final_norm = "gpt_neox.final_layer_norm",
                 .head = "embed_out"};
  model.vocabulary = config.size("vocab_size");
  model.width = config.size_up_to(kLargestWidth, "hidden_size");
  model.layers = config.size_up_to(kMostLayers, "num_hidden_layers");
  model.heads = model.kv_heads = config.size_up_to(kMostHeads, "num_attention_heads");
  model.head_size = head_size_from(config, "num_attention_heads", model);
  model.mlp_width = config.size("intermediate_size");
  model.max_positions = config.size("max_position_embeddings", 2048);

  model.norm = NormKind::kLayer;
  model.norm_epsilon = config.number("layer_norm_eps", 1e-5);
  model.parallel_residual = config.flag("use_parallel_residual", true);
  model.activation = config.activation("hidden_act", "gelu");
  model.query_key_value_by_head = model.mlp_bias = true;
  model.query_key_value_bias = model.attention_output_bias = config.flag("attention_bias", true);
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.attention.scale = inverse_root(static_cast<double>(model.head_size));
  RopeSettings rope = rope_settings(config, "rotary_emb_base");
  rope.rotated_share =
      rope.scaling.number("partial_rotary_factor", config.number("rotary_pct", 0.25));
  add_rotary(model, rope);

  model.initial_deviation = model.initial_output_deviation =
      config.number("initializer_range", 0.02);
  model.dropout.embedding = model.dropout.residual = config.dropout("hidden_dropout");
  model.dropout.attention = config.dropout("attention_dropout");
  return model;
}

}  // namespace zerotrain
