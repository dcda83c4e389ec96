#include "models/architecture.h"

#include <array>
#include <cmath>

#include "models/families/families.h"

namespace zerotrain {
namespace {

struct Family {
  const char* model_type;
  Architecture (*read)(const ModelConfig&);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"gemma2", gemma2},
    {"gemma3_text", gemma3},
    {"gpt2", gpt2},
    {"gpt_neox", gpt_neox},
    {"gptj", gptj},
    {"llama", llama},
    {"mistral", mistral},
    {"phi3", phi3},
    {"qwen2", qwen2},
    {"qwen3", qwen3},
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

}  // namespace

int64_t head_size_from(const ModelConfig& config, const std::string& heads_key,
                       const Architecture& model) {
  if (model.width % model.heads != 0) {
    config.reject(heads_key, formatted("it must divide the hidden size {}", model.width));
  }
  return model.width / model.heads;
}

void read_sliding_layers(const ModelConfig& config, Architecture& model,
                         const std::function<bool(int64_t layer)>& slides_by_default) {
  const Json& types = config.value("layer_types");
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != model.layers))
    config.reject("layer_types", formatted("it must list the {} layers' types", model.layers));
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    if (!types.is_null() && types[layer] != "sliding_attention" && types[layer] != "full_attention")
      config.reject("layer_types", "zerotrain implements full_attention and sliding_attention");
    model.sliding_layers.push_back(types.is_null() ? slides_by_default(layer)
                                                   : types[layer] == "sliding_attention");
  }
  if (std::ranges::count(model.sliding_layers, true) > 0)
    model.attention.window = config.size("sliding_window");
}

float inverse_root(double value) { return static_cast<float>(1 / std::sqrt(value)); }

Architecture read_architecture(const Path& config_file) {
  const ModelConfig config(read_json_object(config_file), config_file.string() + ": ");
  const Family& family = family_of(config);
  config.require("quantization_config", nullptr);
  config.require("per_layer_config", nullptr);
  config.require("use_bidirectional_attention", false);
  config.require("is_causal", true);
  Architecture model = family.read(config);
  constexpr double kMostParameters = 2e12;
  const int64_t rows_a_layer =
      2 * (model.heads + model.kv_heads) * model.head_size + 3 * model.mlp_width;
  const int64_t positions = model.names.positions.empty() ? 0 : model.max_positions;
  const double parameters =
      static_cast<double>(model.layers * rows_a_layer + 2 * model.vocabulary + positions) *
      static_cast<double>(model.width);
  if (parameters > kMostParameters) {
    throw InputError(
        "{} describes about {:.1g} parameters, and the limit is {:.1g}. Check its sizes",
        config_file.string(), parameters, kMostParameters);
  }
  model.model_type = family.model_type;
  model.stop_ids = config.token_ids("eos_token_id");
  return model;
}

}  // namespace zerotrain
