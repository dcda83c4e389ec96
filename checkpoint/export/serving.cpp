#include "checkpoint/export/serving.h"

#include "checkpoint/pretrained/adapter.h"
#include "core/shell.h"

namespace zerotrain {
namespace {

constexpr const char* kServingGuide = "docs/guides/serving.md";
constexpr int64_t kHighestRankOfVllm = 512;

// By the loaders of vLLM 0.36 and llama.cpp. The guide has the table.
std::optional<std::string> obstacle_to_serving(const Json& config, const Json& base) {
  if (config.contains("trainable_token_indices"))
    return "vLLM and llama.cpp cannot load this adapter's trained token rows";
  if (config.contains("modules_to_save")) return "vLLM cannot load this adapter's saved modules";
  if (config.at("r") > kHighestRankOfVllm)
    return formatted("vLLM cannot load an adapter of a rank above {}", kHighestRankOfVllm);
  if (config.contains("target_parameters"))
    return "llama.cpp cannot convert adapters of experts, and vLLM may need special flags for them";
  if (config.at("use_rslora") == true) return "llama.cpp would scale this rsLoRA adapter wrongly";
  if (base.at("quantization") == "nf4")
    return "this adapter was trained on the NF4 values of its base, which a server does not know";
  return std::nullopt;
}

}  // namespace

void refuse_gguf(const Path& output) {
  if (!lowercase(output.string()).ends_with(".gguf")) return;
  throw InputError(
      "{} is the name of a GGUF file, and zerotrain writes Hugging Face folders. Name a folder, "
      "and "
      "convert the model with llama.cpp's convert_hf_to_gguf.py, as {} shows",
      output.string(), kServingGuide);
}

void advise_on_serving(const ModelDescription& exported, const Path& folder, Log& log) {
  if (exported.single_file != kAdapterWeights) return;
  const auto obstacle = obstacle_to_serving(Json::parse(exported.files.at(kAdapterConfig)),
                                            Json::parse(exported.files.at(kAdapterBase)));
  if (!obstacle) return;
  log.note(formatted("{}. To serve it, merge it with `zerotrain consolidate {} merged`; see {}",
                     *obstacle, shell_word(folder.string()), kServingGuide));
}

}  // namespace zerotrain
