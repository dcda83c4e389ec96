#include <cmath>

#include "models/families/families.h"

namespace zerotrain {

Architecture gpt2_like(const ModelConfig& config) {
  require_plain_decoder(config);
  Architecture model;
  model.names = {.base = "transformer.",
                 .embedding = "transformer.wte",
                 .layers = "transformer.h",
                 .final_norm = "transformer.ln_f"};
  model.vocabulary = config.size("vocab_size", 50257);
  model.hidden_size = config.size_up_to(kLargestHiddenSize, "n_embd", 768);
  model.max_positions = config.size("n_positions", 1024);
  model.norm = NormKind::kLayer;
  model.norm_epsilon = config.number("layer_norm_epsilon", 1e-5);
  model.tied_head = config.flag("tie_word_embeddings", true);

  AttentionSpec attention;
  attention.heads = attention.kv_heads = config.size_up_to(kMostHeads, "n_head", 12);
  attention.head_size = head_size_from(config, "n_head", model.hidden_size, attention.heads);
  attention.scores.scale = inverse_root(static_cast<double>(attention.head_size));
  MlpSpec mlp{.bias = true};
  mlp.intermediate_size = config.size("n_inner", 4 * model.hidden_size);
  mlp.activation = config.activation("activation_function", "gelu_new");
  const LayerSpec layer = usual_layer("ln_1", attention, "", mlp);
  model.layers.assign(config.size_up_to(kMostLayers, "n_layer", 12), layer);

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
  model.weight_layout = WeightLayout::kInOut;
  for (LayerSpec& layer : model.layers) feed_forward_of(layer).input_norm = "ln_2";
  for (float number = 1; AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.input_modules = {"attn.c_attn"};
    attention.output_module = "attn.c_proj";
    attention.input_bias = attention.output_bias = true;
    if (!config.flag("scale_attn_weights", true)) attention.scores.scale = 1;
    if (config.flag("scale_attn_by_inverse_layer_idx", false)) attention.scores.scale /= number++;
  }
  for (MlpSpec& mlp : all<MlpSpec>(model)) {
    mlp.input_modules = {"mlp.c_fc"};
    mlp.output_module = "mlp.c_proj";
  }
  model.initial_output_deviation /= std::sqrt(2 * model.depth());
  model.names.peft_targets = {"c_attn"};
  return model;
}

}  // namespace zerotrain
