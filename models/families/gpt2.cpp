#include <cmath>

#include "models/families/families.h"

namespace zerotrain {

Architecture gpt2_like(const ModelConfig& config) {
  Architecture model;
  model.names = {.base = "transformer.",
                 .embedding = "transformer.wte",
                 .layers = "transformer.h",
                 .attention_norm = "ln_1",
                 .final_norm = "transformer.ln_f"};
  model.vocabulary = config.size("vocab_size", 50257);
  model.width = config.size_up_to(kLargestWidth, "n_embd", 768);
  model.layers = config.size_up_to(kMostLayers, "n_layer", 12);
  model.heads = model.kv_heads = config.size_up_to(kMostHeads, "n_head", 12);
  model.head_size = head_size_from(config, "n_head", model);
  model.mlp_width = config.size("n_inner", 4 * model.width);
  model.max_positions = config.size("n_positions", 1024);

  model.norm = NormKind::kLayer;
  model.norm_epsilon = config.number("layer_norm_epsilon", 1e-5);
  model.activation = config.activation("activation_function", "gelu_new");
  model.mlp_bias = true;
  model.tied_head = config.flag("tie_word_embeddings", true);
  model.attention.scale = inverse_root(static_cast<double>(model.head_size));

  model.initial_deviation = model.initial_output_deviation =
      config.number("initializer_range", 0.02);
  model.dropout = {config.dropout("embd_pdrop", 0.1), config.dropout("attn_pdrop", 0.1),
                   config.dropout("resid_pdrop", 0.1)};
  return model;
}

Architecture gpt2(const ModelConfig& config) {
  config.require("add_cross_attention", false);
  Architecture model = gpt2_like(config);
  model.names.positions = "transformer.wpe";
  model.names.query_key_value = {"attn.c_attn"};
  model.names.attention_output = "attn.c_proj";
  model.names.mlp_norm = "ln_2";
  model.names.mlp_input = {"mlp.c_fc"};
  model.names.mlp_output = "mlp.c_proj";
  model.weight_layout = WeightLayout::kInOut;
  model.query_key_value_bias = model.attention_output_bias = true;
  if (!config.flag("scale_attn_weights", true)) model.attention.scale = 1;
  model.attention_scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false);
  model.initial_output_deviation /= std::sqrt(2 * model.layers);
  return model;
}

}  // namespace zerotrain
