#include "models/families/families.h"

namespace zerotrain {
namespace {

AttentionSpec llama_attention(const ModelConfig& config, int64_t hidden_size) {
  AttentionSpec attention{
      .input_modules = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
      .output_module = "self_attn.o_proj"};
  attention.heads = config.size_up_to(kMostHeads, "num_attention_heads");
  attention.kv_heads = config.size("num_key_value_heads", attention.heads);
  if (attention.heads % attention.kv_heads != 0)
    config.reject("num_key_value_heads", formatted("it must divide the {} heads", attention.heads));
  attention.head_size = config.has("head_dim") ? config.size_up_to(kLargestHead, "head_dim")
                                               : head_size_from(config, "num_attention_heads",
                                                                hidden_size, attention.heads);
  attention.scores.scale = inverse_root(static_cast<double>(attention.head_size));
  return attention;
}

MlpSpec llama_mlp(const ModelConfig& config) {
  MlpSpec mlp{.input_modules = {"mlp.gate_proj", "mlp.up_proj"},
              .output_module = "mlp.down_proj",
              .gated = true};
  mlp.intermediate_size = config.size("intermediate_size");
  mlp.activation = config.activation("hidden_act", "silu");
  return mlp;
}

}  // namespace

Architecture llama_like(const ModelConfig& config) {
  require_plain_decoder(config);
  Architecture model;
  model.names = {.base = "model.",
                 .embedding = "model.embed_tokens",
                 .layers = "model.layers",
                 .final_norm = "model.norm"};
  model.vocabulary = config.size("vocab_size");
  model.hidden_size = config.size_up_to(kLargestHiddenSize, "hidden_size");
  const int64_t depth = config.size_up_to(kMostLayers, "num_hidden_layers");
  const AttentionSpec attention = llama_attention(config, model.hidden_size);
  model.layers.assign(depth, usual_layer("input_layernorm", attention, "post_attention_layernorm",
                                         llama_mlp(config)));
  model.max_positions = config.size("max_position_embeddings", 2048);

  model.norm_epsilon = config.number("rms_norm_eps", 1e-6);
  model.tied_head = config.flag("tie_word_embeddings", false);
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
  add_rope(model, rope_settings(config));
  read_attention_bias(config, model);
  for (MlpSpec& mlp : all<MlpSpec>(model)) mlp.bias = config.flag("mlp_bias", false);
  return model;
}

}  // namespace zerotrain
