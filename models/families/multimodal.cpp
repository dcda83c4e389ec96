// The language models inside multimodal checkpoints. Only the language model is trained.
#include "models/families/families.h"

namespace zerotrain {
namespace {

// Only the outer config says whether the head is tied.
Architecture within_multimodal(Architecture model, const ModelConfig& config,
                               bool tied_by_default) {
  ModuleNames& names = model.names;
  for (std::string* name : {&names.base, &names.embedding, &names.layers, &names.final_norm})
    name->insert(std::string_view("model.").size(), "language_model.");
  names.multimodal = true;
  // transformers 4 wrote these names, and transformers 5 does for Gemma 3 and Mistral 3.
  names.stored_as = {{names.base, "language_model.model."},
                     {"lm_head.", "language_model.lm_head."}};
  model.tied_head = config.flag("tie_word_embeddings", tied_by_default);
  return model;
}

}  // namespace

Architecture mistral3(const ModelConfig& config) {
  const ModelConfig text = config.section(kTextConfig);
  const std::string type = text.word("model_type", "mistral");
  if (type != "mistral" && type != "ministral3")
    text.reject("model_type", "zerotrain implements mistral and ministral3 inside mistral3");
  return within_multimodal(type == "mistral" ? mistral(text) : ministral3(text), config, true);
}

// For text, all three axes of Qwen3-VL's RoPE have the token's position.
Architecture qwen3_vl(const ModelConfig& config) {
  const ModelConfig text =
      config.section(kTextConfig)
          .with_defaults({{"rope_theta", 5e5}, {"max_position_embeddings", 128000}});
  return within_multimodal(qwen3(text.with({{"use_sliding_window", false}})), config, false);
}

// transformers always renormalises this model's routing weights. The published files have the
// experts transposed, and those that transformers 5 saves do not.
Architecture qwen3_vl_moe(const ModelConfig& config) {
  const ModelConfig text = config.section(kTextConfig)
                               .with_defaults({{"rope_theta", 5e5},
                                               {"max_position_embeddings", 128000},
                                               {"num_key_value_heads", 16},
                                               {"num_experts", 60},
                                               {"num_experts_per_tok", 4},
                                               {"moe_intermediate_size", 1408}});
  Architecture model =
      qwen3_moe(text.with({{"use_sliding_window", false}, {"norm_topk_prob", true}}));
  model.names.saves_each_expert = false;
  model.names.experts_may_be_transposed = true;
  return within_multimodal(std::move(model), config, false);
}

Architecture multimodal_gemma3(const ModelConfig& config) {
  const ModelConfig text = config.section(kTextConfig);
  text.require("final_logit_softcapping", nullptr);  // the multimodal model would ignore it
  return within_multimodal(gemma3(text), config, true);
}

Architecture multimodal_gemma4(const ModelConfig& config) {
  return within_multimodal(gemma4(config.section(kTextConfig)), config, true);
}

Architecture multimodal_gemma4_unified(const ModelConfig& config) {
  return within_multimodal(gemma4_unified(config.section(kTextConfig)), config, true);
}

Architecture multimodal_qwen3_5(const ModelConfig& config) {
  return within_multimodal(qwen3_5(config.section(kTextConfig)), config, false);
}

Architecture multimodal_qwen3_5_moe(const ModelConfig& config) {
  return within_multimodal(qwen3_5_moe(config.section(kTextConfig)), config, false);
}

// Only Qwen3-VL's files come in both layouts.
void Architecture::set_layout_of_experts(WeightLayout layout) {
  for (MoeSpec& experts : all<MoeSpec>(*this)) experts.layout = layout;
}

}  // namespace zerotrain
