#include "models/families/families.h"

namespace zerotrain {

Architecture gpt_neox(const ModelConfig& config) {
  require_plain_decoder(config);
  Architecture model;
  model.names = {.base = "gpt_neox.",
                 .embedding = "gpt_neox.embed_in",
                 .layers = "gpt_neox.layers",
                 .final_norm = "gpt_neox.final_layer_norm",
                 .head = "embed_out"};
  model.vocabulary = config.size("vocab_size");
  model.hidden_size = config.size_up_to(kLargestHiddenSize, "hidden_size");
  model.max_positions = config.size("max_position_embeddings", 2048);
  model.norm = NormKind::kLayer;
  model.norm_epsilon = config.number("layer_norm_eps", 1e-5);
  model.tied_head = config.flag("tie_word_embeddings", false);

  AttentionSpec attention{.input_modules = {"attention.query_key_value"},
                          .output_module = "attention.dense",
                          .inputs = AttentionSpec::Inputs::kByHead};
  attention.heads = attention.kv_heads = config.size_up_to(kMostHeads, "num_attention_heads");
  attention.head_size =
      head_size_from(config, "num_attention_heads", model.hidden_size, attention.heads);
  attention.scores.scale = inverse_root(static_cast<double>(attention.head_size));
  MlpSpec mlp{
      .input_modules = {"mlp.dense_h_to_4h"}, .output_module = "mlp.dense_4h_to_h", .bias = true};
  mlp.intermediate_size = config.size("intermediate_size");
  mlp.activation = config.activation("hidden_act", "gelu");
  LayerSpec layer = usual_layer("input_layernorm", attention, "post_attention_layernorm", mlp);
  feed_forward_of(layer).parallel = config.flag("use_parallel_residual", true);
  model.layers.assign(config.size_up_to(kMostLayers, "num_hidden_layers"), layer);
  read_attention_bias(config, model, true);
  add_rope(model,
           with_rotated_fraction(rope_settings(config, "rotary_emb_base"), "rotary_pct", 0.25));

  model.initial_deviation = model.initial_output_deviation =
      config.number("initializer_range", 0.02);
  model.dropout.embedding = model.dropout.residual = config.dropout("hidden_dropout");
  model.dropout.attention = config.dropout("attention_dropout");
  model.names.peft_targets = {"query_key_value"};
  return model;
}

}  // namespace zerotrain
