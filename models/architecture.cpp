#include "models/architecture.h"

#include <array>

#include "models/families/families.h"

namespace zerotrain {
namespace {

struct Family {
  const char* model_type;
  Architecture (*read)(const ModelConfig&);
};

constexpr auto kFamilies =
    std::to_array<Family>({{"gpt2", gpt2}, {"llama", llama}, {"qwen2", qwen2}});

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

Architecture read_architecture(const Path& config_file) {
  const ModelConfig config(read_json_object(config_file), config_file.string() + ": ");
  const Family& family = family_of(config);
  config.require("quantization_config", nullptr);
  Architecture model = family.read(config);
  model.model_type = family.model_type;
  model.stop_ids = config.token_ids("eos_token_id");
  return model;
}

}  // namespace zerotrain
