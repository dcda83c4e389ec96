#include "models/families/families.h"

namespace zerotrain {
namespace {

using Inputs = AttentionSpec::Inputs;

// transformers 5 rewrites the full-attention layers' head size and KV head count as
// `per_layer_config`.
ModelConfig heads_of_full_layers(const ModelConfig& config, const Architecture& model) {
  constexpr const char* kKey = "per_layer_config";
  if (!config.has(kKey)) {
    const bool differ =
        config.flag("attention_k_eq_v", false) && config.has("num_global_key_value_heads");
    Json heads = {{"head_dim", config.size_up_to(kLargestHead, "global_head_dim", 512)}};
    if (differ) heads["num_key_value_heads"] = config.size("num_global_key_value_heads");
    return config.with(heads);
  }
  std::vector<Json> of_layers(model.depth(), Json::object());
  for (const auto& [number, settings] : config.value(kKey).items()) {
    const int64_t layer = parse_count(number).value_or(model.depth());
    if (layer >= model.depth() || !settings.is_object())
      config.reject(kKey, "it must map layer numbers to objects");
    of_layers[layer] = settings;
  }
  const Json& of_full = of_layers.back();
  bool is_known =
      of_full.size() == of_full.count("head_dim") + of_full.count("num_key_value_heads");
  for (size_t layer = 0; const AttentionSpec& attention : all<AttentionSpec>(model))
    is_known &= of_layers[layer++] == (attention.slides() ? Json::object() : of_full);
  if (!is_known)
    config.reject(kKey,
                  "zerotrain implements one head_dim and num_key_value_heads for all the "
                  "full_attention layers");
  return config.with(of_full);
}

void read_attention(const ModelConfig& config, Architecture& model) {
  read_sliding_layers(config, model, [](int64_t layer) { return (layer + 1) % 6 != 0; });
  all<AttentionSpec>(model).back().get().scores.window = AttentionScores().window;
  normalize_heads(model);
  const ModelConfig of_full = heads_of_full_layers(config, model);
  for (AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.scores.scale = 1;
    attention.normalizes_values = true;
    attention.rope = attention.slides() ? 1 : 0;
    if (attention.slides()) continue;
    attention.head_size = of_full.size_up_to(kLargestHead, "head_dim");
    attention.kv_heads = of_full.size("num_key_value_heads", attention.kv_heads);
    if (attention.heads % attention.kv_heads != 0)
      of_full.reject("num_key_value_heads",
                     formatted("in the full_attention layers too, it must divide the {} heads",
                               attention.heads));
    if (!config.flag("attention_k_eq_v", false)) continue;
    attention.inputs = Inputs::kKeysAsValues;
    attention.input_modules.pop_back();
  }
  for (const auto& [type, sizes] :
       {std::pair("full_attention", of_full), {"sliding_attention", config}}) {
    RopeSettings rope(config, config.section("rope_parameters").section(type), 1e4);
    rope.head_size = sizes.size_up_to(kLargestHead, "head_dim");
    add_rope(model, rope);
  }
}

// Each of the last layers shares the keys and values of the last layer of its type before them.
void share_keys_and_values(const ModelConfig& config, Architecture& model) {
  constexpr const char* kKey = "num_kv_shared_layers";
  if (config.number(kKey, 0) == 0) return;
  const int64_t first = model.depth() - config.size_up_to(model.depth(), kKey);
  const auto attention = all<AttentionSpec>(model);
  for (int64_t layer = first; layer < model.depth(); ++layer) {
    AttentionSpec& own = attention[layer];
    own.kv_source_layer = first - 1;
    while (own.kv_source_layer >= 0 &&
           attention[own.kv_source_layer].get().slides() != own.slides())
      --own.kv_source_layer;
    if (own.kv_source_layer < 0)
      config.reject(kKey,
                    "a layer of each type must come before the layers that share keys and values");
    attention[own.kv_source_layer].get().is_kv_source = true;
    own.inputs = Inputs::kQueries;
    own.input_modules.resize(1);
    if (config.flag("use_double_wide_mlp", false))
      std::get<MlpSpec>(feed_forward_of(model.layers[layer]).kind).intermediate_size *= 2;
  }
}

void add_experts(const ModelConfig& config, Architecture& model) {
  SharedExpertSpec both{.mlp_output_norm = "post_feedforward_layernorm_1",
                        .experts_norm = "pre_feedforward_layernorm_2",
                        .experts_output_norm = "post_feedforward_layernorm_2"};
  both.experts = read_experts(config, model, "moe_intermediate_size", "top_k_experts");
  both.experts.module = "experts";
  both.experts.router = "router.proj";
  both.experts.router_norm = "router.scale";
  both.experts.expert_scales = "router.per_expert_scale";
  for (LayerSpec& layer : model.layers) {
    both.mlp = std::get<MlpSpec>(feed_forward_of(layer).kind);
    feed_forward_of(layer).kind = both;
  }
}

void add_layer_embeddings(const ModelConfig& config, Architecture& model) {
  const LayerEmbeddingSpec embedding{
      config.size("vocab_size_per_layer_input", 262144),
      config.size_up_to(kLargestHiddenSize, "hidden_size_per_layer_input"),
      config.activation("hidden_activation", "gelu_pytorch_tanh")};
  if (embedding.rows < model.vocabulary)
    config.reject("vocab_size_per_layer_input",
                  formatted("it must be at least vocab_size, {}", model.vocabulary));
  for (LayerSpec& layer : model.layers) layer.sublayers.emplace_back().kind = embedding;
}

}  // namespace

Architecture gemma4(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "vocab_size": 262144, "num_hidden_layers": 30, "head_dim": 256, "sliding_window": 512,
    "max_position_embeddings": 131072, "hidden_size_per_layer_input": 256,
    "rope_parameters": {"full_attention": {
      "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})"));
  config.require("use_bidirectional_attention", "vision");  // text stays causal
  Architecture model = gemma_like(
      config.with({{"per_layer_config", nullptr}, {"use_bidirectional_attention", nullptr}}));
  model.norm_weight_offset = 0;
  for (LayerSpec& layer : model.layers) layer.output_scale = "layer_scalar";
  read_attention(config, model);
  share_keys_and_values(config, model);
  if (config.flag("enable_moe_block", false)) add_experts(config, model);
  if (config.number("hidden_size_per_layer_input", 0) > 0) add_layer_embeddings(config, model);
  return model;
}

// The unified model has neither experts nor per-layer embeddings.
Architecture gemma4_unified(const ModelConfig& given) {
  return gemma4(given.with_defaults({{"sliding_window", 1024}, {"max_position_embeddings", 262144}})
                    .with({{"hidden_size_per_layer_input", 0}, {"enable_moe_block", false}}));
}

}  // namespace zerotrain
