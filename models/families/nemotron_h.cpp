// Each layer of Nemotron-H is a single sublayer, called its mixer whatever its kind. It has no
// RoPE.
#include <map>

#include "models/families/families.h"

namespace zerotrain {
namespace {

// A letter for each layer: M for Mamba-2, * for attention, - for an MLP and E for an MoE.
std::string pattern_of_layers(const ModelConfig& config) {
  const std::map<Json, char> letters = {
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  const char* key =
      config.has("layers_block_type") ? "layers_block_type" : "hybrid_override_pattern";
  std::string pattern = config.has("layers_block_type") ? "" : config.word(key);
  for (const Json& type : config.value("layers_block_type"))
    pattern += letters.contains(type) ? letters.at(type) : '?';
  if (pattern.empty() || std::ssize(pattern) > kMostLayers ||
      pattern.find_first_not_of("M*-E") != std::string::npos)
    config.reject(key, formatted("it must list up to {} layers of Mamba-2, attention, MLPs or MoEs",
                                 kMostLayers));
  return pattern;
}

LinearAttentionSpec read_mamba(const ModelConfig& config) {
  // The first published configs have other names for some keys.
  const auto key = [&](const char* older, const char* newer) {
    return config.has(older) ? older : newer;
  };
  const char* groups = key("mamba_n_groups", "n_groups");
  const RecurrentHeads heads{config.size_up_to(kMostHeads, groups, 8),
                             config.size_up_to(kMostHeads, "mamba_num_heads", 128),
                             config.size_up_to(kLargestHead, "ssm_state_size", 128),
                             config.size_up_to(kLargestHead, "mamba_head_dim", 64),
                             RecurrentRule::kMamba};
  if (heads.value_heads % heads.key_heads != 0)
    config.reject(groups, formatted("it must divide the {} heads", heads.value_heads));
  return {"mixer",
          heads,
          config.size_up_to(kLargestKernelSize, key("mamba_d_conv", "conv_kernel"), 4),
          config.activation("mamba_hidden_act", "silu"),
          config.flag(key("mamba_conv_bias", "use_conv_bias"), true),
          config.flag("use_bias", false),
          config.number(key("mamba_dt_min", "time_step_min"), 1e-3)};
}

SharedExpertSpec read_nemotron_experts(const ModelConfig& config, Architecture& model,
                                       const MlpSpec& mlp) {
  config.require("moe_latent_size", nullptr);
  SharedExpertSpec both{read_sigmoid_experts(config, model), moved_to("mixer.shared_experts", mlp)};
  both.mlp.intermediate_size = config.size("moe_shared_expert_intermediate_size", 7688);
  both.experts.module = "mixer.experts";
  both.experts.router = "mixer.gate";
  both.experts.choice_bias = "mixer.gate.e_score_correction_bias";
  both.experts.gated = false;
  return both;
}

}  // namespace

Architecture nemotron_h(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 4096,
    "intermediate_size": 21504, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688})"));
  config.require("attention_bias", false);
  config.require("sliding_window", nullptr);
  config.require("tie_word_embeddings", false);
  Architecture model = llama_like(config.with(
      {{"num_hidden_layers", 1}, {"rms_norm_eps", config.number("layer_norm_epsilon", 1e-5)}}));
  model.extrapolates = true;
  model.padding_id = -1;  // transformers trains that row too
  model.names.embedding = "model.embeddings";
  model.names.final_norm = "model.norm_f";
  model.names.saved_as = {"model.", "backbone."};
  model.names.stored_as = {model.names.saved_as};
  model.names.peft_targets = {"q_proj", "k_proj", "v_proj", "o_proj"};
  model.names.expert_modules = {"up_proj", "down_proj"};

  AttentionSpec& attention = all<AttentionSpec>(model).at(0);
  attention.input_modules = {"mixer.q_proj", "mixer.k_proj", "mixer.v_proj"};
  attention.output_module = "mixer.o_proj";
  attention.rope.reset();
  MlpSpec& mlp = all<MlpSpec>(model).at(0);
  mlp = {{"mixer.up_proj"},     "mixer.down_proj",
         mlp.intermediate_size, config.activation("mlp_hidden_act", "relu2"),
         /*gated=*/false,       config.flag("mlp_bias", false)};

  const std::string pattern = pattern_of_layers(config);
  std::map<char, SublayerKind> kinds = {{'*', attention}, {'-', mlp}, {'M', read_mamba(config)}};
  if (pattern.find('E') != std::string::npos)
    kinds['E'] = read_nemotron_experts(config, model, mlp);
  model.layers.clear();
  for (const char letter : pattern)
    model.layers.emplace_back().sublayers.push_back({"norm", kinds.at(letter)});
  return model;
}

}  // namespace zerotrain
