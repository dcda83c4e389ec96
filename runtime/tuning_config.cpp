// The flags for training only part of a model.
#include <sstream>

#include "runtime/engine_config.h"
#include "runtime/flags.h"

namespace zerotrain {
namespace {

std::vector<std::string> read_targets(Config& config) {
  std::vector<std::string> targets;
  for (std::string list : config.texts(flag_key("lora-targets"))) {
    std::ranges::replace(list, ',', ' ');
    std::istringstream words(list);
    for (std::string word; words >> word;) targets.push_back(word);
  }
  if (targets.empty() && config.is_decided(flag_key("lora-targets")))
    config.reject(flag_key("lora-targets"), "it must name a module, such as q_proj");
  // PEFT's and LLaMA-Factory's words for the default.
  if (targets.size() == 1 && (targets[0] == "all-linear" || targets[0] == "all")) return {};
  return targets;
}

void refuse(const Config& config, std::initializer_list<const char*> flags,
            std::string_view reason) {
  for (const char* flag : flags) {
    if (config.is_decided(flag_key(flag))) config.reject(flag_key(flag), reason);
  }
}

}  // namespace

Tuning read_tuning(Config& config, const std::optional<LoraOptions>& adapter, bool training) {
  const std::string quantize = flag_key("quantize-base");
  Tuning tuning{.lora = adapter,
                .quantize = config.is_decided(quantize) &&
                            config.choice(quantize, "none", {"nf4", "none"}) == "nf4",
                .inference = !training};
  if (!training) return tuning;
  if (config.boolean(flag_key("from-scratch"), false))
    refuse(config, {"lora-rank", "freeze", "adapter"},
           "it needs pretrained weights. Leave out --from-scratch");
  if (adapter) {
    refuse(config, {"lora-rank", "lora-alpha", "lora-targets", "freeze"},
           "the adapter that is given decides what trains. Leave the flag out, or consolidate the "
           "adapter first");
    return tuning;
  }
  tuning.freeze = config.texts(flag_key("freeze"));
  if (const auto rank =
          config.optional_integer(flag_key("lora-rank"), {.least = 1, .most = 1 << 16})) {
    tuning.lora = {*rank, config.number(flag_key("lora-alpha"), 2 * *rank, Bounds::positive()),
                   read_targets(config)};
  } else {
    refuse(config, {"lora-alpha", "lora-targets"}, "it needs --lora-rank");
  }
  return tuning;
}

}  // namespace zerotrain
