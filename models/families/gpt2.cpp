#include <cmath>

#include "models/families/families.h"

namespace zerotrain {

Architecture gpt2(const ModelConfig& config) {
  config.require("add_cross_attention", false);

  Architecture model;
  model.names = {.base = "transformer.",
                 .embedding = "transformer.wte",
                 .positions = "transformer.wpe",
                 .layers = "transformer.h",
                 .attention_norm = "ln_1",
                 .query_key_value = {"attn.c_attn"},
                 .attention_output = "attn.c_proj",
                 .mlp_norm = "ln_2",
                 .mlp_input = {"mlp.c_fc"},
                 .mlp_output = "mlp.c_proj",
                 .final_norm = "transformer.ln_f"};
  model.vocabulary = config.size("vocab_size", 50257);
  model.width = config.size("n_embd", 768);
  model.layers = config.size("n_layer", 12);
  model.heads = config.size("n_head", 12);
  model.kv_heads = model.heads;
  model.head_size = head_size_from(config, "n_head", model);
  model.mlp_width = config.size("n_inner", 4 * model.width);
  model.max_positions = config.size("n_positions", 1024);

  model.norm = NormKind::kLayer;
  model.norm_epsilon = config.number("layer_norm_epsilon", 1e-5);
  model.activation = config.activation("activation_function", "gelu_new");
  model.weight_layout = WeightLayout::kInOut;
  model.query_key_value_bias = model.attention_output_bias = model.mlp_bias = true;
  model.tied_head = config.flag("tie_word_embeddings", true);
  if (config.flag("scale_attn_weights", true))
    model.attention_scale = 1 / std::sqrt(model.head_size);
  model.attention_scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false);

  model.initial_deviation = config.number("initializer_range", 0.02);
  model.initial_output_deviation = model.initial_deviation / std::sqrt(2 * model.layers);
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    config.collect_dropout(key, 0.1, model.dropout_settings);
  }
  return model;
}

}  // namespace zerotrain
