// The table of families, and what is checked of every config.
#include "models/families/families.h"

namespace zerotrain {
namespace {

struct Family {
  const char* model_type;
  Architecture (*read)(const ModelConfig&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"deepseek_v3", deepseek_v3},
    {"gemma2", gemma2},
    {"gemma3", multimodal_gemma3},
    {"gemma3_text", gemma3},
    {"gemma4", multimodal_gemma4},
    {"gemma4_text", gemma4},
    {"gemma4_unified", multimodal_gemma4_unified},
    {"gemma4_unified_text", gemma4_unified},
    {"glm4_moe", glm4_moe},
    {"glm4_moe_lite", glm4_moe_lite},
    {"gpt2", gpt2},
    {"gpt_neox", gpt_neox},
    {"gpt_oss", gpt_oss},
    {"gptj", gptj},
    {"granite", granite},
    {"lfm2", lfm2},
    {"llama", llama},
    {"minimax_m2", minimax_m2},
    {"ministral3", ministral3},
    {"mistral", mistral},
    {"mistral3", mistral3},
    {"mixtral", mixtral},
    {"nemotron_h", nemotron_h},
    {"olmo3", olmo3},
    {"phi3", phi3},
    {"qwen2", qwen2},
    {"qwen3", qwen3},
    {"qwen3_5", multimodal_qwen3_5},
    {"qwen3_5_moe", multimodal_qwen3_5_moe},
    {"qwen3_5_moe_text", qwen3_5_moe},
    {"qwen3_5_text", qwen3_5},
    {"qwen3_moe", qwen3_moe},
    {"qwen3_vl", qwen3_vl},
    {"qwen3_vl_moe", qwen3_vl_moe},
    {"smollm3", smollm3},
});

const Family& family_of(const ModelConfig& config) {
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    if (config.value("model_type") == family.model_type) return family;
    known.emplace_back(family.model_type);
  }
  config.reject("model_type",
                formatted("zerotrain implements the architectures {}", alternatives(known)));
}

void check_size(const Architecture& model, const Path& config_file) {
  constexpr double kMostParameters = 2e12;
  const int64_t rows =
      2 * model.vocabulary + (model.names.positions.empty() ? 0 : model.max_positions);
  double parameters = static_cast<double>(rows) * static_cast<double>(model.hidden_size);
  for (const SublayerTraits& sublayer : model.traits()) parameters += sublayer.parameters;
  if (parameters <= kMostParameters) return;
  throw InputError("{} describes about {:.1g} parameters, and the limit is {:.1g}. Check its sizes",
                   config_file.string(), parameters, kMostParameters);
}

void check_quantization(const ModelConfig& config) {
  if (!config.has("quantization_config")) return;
  const ModelConfig section = config.section("quantization_config");
  if (section.value("quant_method") == "fp8" || section.value("quant_method") == "mxfp4") return;
  section.reject("quant_method", "zerotrain reads fp8 and mxfp4. Start from the unquantised model");
}

}  // namespace

Architecture read_architecture(const Path& config_file) {
  const ModelConfig config(read_json_object(config_file), config_file.string() + ": ");
  const Family& family = family_of(config);
  check_quantization(config);
  Architecture model = family.read(config);
  check_size(model, config_file);
  model.model_type = family.model_type;
  model.stop_ids = config.token_ids("eos_token_id");
  if (model.stop_ids.empty() && model.names.multimodal)
    model.stop_ids = config.section(kTextConfig).token_ids("eos_token_id");
  return model;
}

}  // namespace zerotrain
