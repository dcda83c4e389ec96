// Language models that lie inside one that also takes images. Only they are trained.
#include "models/families/families.h"

namespace zerotrain {
namespace {

// The wrapper alone says whether the head is tied.
Architecture wrapped(Architecture model, const ModelConfig& config, bool tied_by_default) {
  ModuleNames& names = model.names;
  for (std::string* name : {&names.base, &names.embedding, &names.layers, &names.final_norm})
    name->insert(std::string_view("model.").size(), "language_model.");
  names.wrapped = true;
  // As transformers 4 wrote them. For Gemma 3 and Mistral 3, so does transformers 5.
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
  return wrapped(type == "mistral" ? mistral(text) : ministral3(text), config, true);
}

// For text, all three axes of its rotary positions are the token's.
Architecture qwen3_vl(const ModelConfig& config) {
  const ModelConfig text =
      config.section(kTextConfig)
          .with_defaults({{"rope_theta", 5e5}, {"max_position_embeddings", 128000}});
  return wrapped(qwen3(text.with({{"use_sliding_window", false}})), config, false);
}

Architecture wrapped_gemma3(const ModelConfig& config) {
  const ModelConfig text = config.section(kTextConfig);
  text.require("final_logit_softcapping", nullptr);  // which this wrapper would leave out
  return wrapped(gemma3(text), config, true);
}

Architecture wrapped_gemma4(const ModelConfig& config) {
  return wrapped(gemma4(config.section(kTextConfig)), config, true);
}

Architecture wrapped_gemma4_unified(const ModelConfig& config) {
  return wrapped(gemma4_unified(config.section(kTextConfig)), config, true);
}

Architecture wrapped_qwen3_5(const ModelConfig& config) {
  return wrapped(qwen3_5(config.section(kTextConfig)), config, false);
}

Architecture wrapped_qwen3_5_moe(const ModelConfig& config) {
  return wrapped(qwen3_5_moe(config.section(kTextConfig)), config, false);
}

}  // namespace zerotrain
