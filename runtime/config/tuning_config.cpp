// The flags for training only part of a model.
#include <sstream>

#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"

namespace zerotrain {
namespace {

// Separated by commas or spaces.
std::vector<std::string> read_words(Config& config, const char* flag, std::string_view wanted) {
  const std::string key = flag_key(flag);
  if (!config.is_decided(key)) return {};
  std::vector<std::string> all;
  for (const Json& item : config.value(key)) {
    std::string list = as_typed(item);
    std::ranges::replace(list, ',', ' ');
    std::istringstream words(list);
    for (std::string word; words >> word;) {
      if (std::ranges::count(all, word) == 0) all.push_back(word);
    }
  }
  if (all.empty()) config.reject(key, formatted("it must name {}", wanted));
  return all;
}

std::vector<std::string> read_targets(Config& config) {
  std::vector<std::string> targets = read_words(config, "lora-targets", "a module, such as q_proj");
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

std::vector<int64_t> read_tokens(Config& config, int64_t vocabulary) {
  const std::string wanted = formatted("token ids below {}, or be none", vocabulary);
  const std::vector<std::string> words = read_words(config, "trainable-tokens", wanted);
  if (words.size() == 1 && lowercase(words[0]) == "none") return {};
  std::set<int64_t> ids;
  for (const std::string& word : words) {
    const int64_t id = parse_count(word).value_or(vocabulary);
    if (id >= vocabulary) config.reject(flag_key("trainable-tokens"), "it must name " + wanted);
    ids.insert(id);
  }
  return {ids.begin(), ids.end()};
}

std::optional<LoraOptions> read_new_adapter(Config& config, const Architecture& architecture) {
  const auto rank = config.optional_integer(flag_key("lora-rank"), {.least = 1, .most = 1 << 16});
  if (!rank) {
    refuse(config,
           {"lora-alpha", "lora-targets", "lora-dropout", "modules-to-save", "trainable-tokens"},
           "it needs --lora-rank");
    return std::nullopt;
  }
  LoraOptions lora{
      .rank = *rank,
      .alpha = config.number(flag_key("lora-alpha"), 2 * *rank, Bounds::positive()),
      .targets = read_targets(config),
      .saved_modules = read_words(config, "modules-to-save", "a module, such as lm_head")};
  std::ranges::replace(lora.saved_modules, std::string("lm_head"), architecture.names.head);
  std::ranges::sort(lora.saved_modules);
  return lora;
}

}  // namespace

TokenRowIds rows_for(const std::vector<int64_t>& tokens, const LoraOptions& lora,
                     const Architecture& architecture) {
  const ModuleNames& names = architecture.names;
  if (tokens.empty() || lora.saved_module_of(names.head + '.') != nullptr) return {};
  if (architecture.tied_head) return {{names.embedding, tokens}};
  return {{names.embedding, tokens}, {names.head, tokens}};
}

Tuning read_tuning(Config& config, StoredModel& model, bool training) {
  const std::string quantize = flag_key("quantize-base");
  Tuning tuning{.lora = model.adapter ? std::optional(model.adapter->options) : std::nullopt,
                .quantize = config.is_decided(quantize) &&
                            config.choice(quantize, "none", {"nf4", "none"}) == "nf4",
                .inference = !training};
  if (!training) return tuning;
  if (config.boolean(flag_key("from-scratch"), false))
    refuse(config, {"lora-rank", "freeze", "adapter"},
           "it needs pretrained weights. Leave out --from-scratch");
  if (tuning.lora) {
    constexpr std::string_view kDecided =
        "the adapter that is given decides what trains. Leave the flag out, or consolidate the "
        "adapter first";
    refuse(config, {"lora-rank", "lora-alpha", "lora-targets", "modules-to-save", "freeze"},
           kDecided);
    if (!tuning.lora->token_rows.empty()) refuse(config, {"trainable-tokens"}, kDecided);
  } else {
    tuning.freeze = config.texts(flag_key("freeze"));
    tuning.lora = read_new_adapter(config, model.architecture);
  }
  if (!tuning.lora) return tuning;
  LoraOptions& lora = *tuning.lora;
  lora.dropout = config.number(flag_key("lora-dropout"), lora.dropout, Bounds::below_one());
  if (unties(lora, model.architecture)) model.untie();
  if (lora.token_rows.empty()) {
    lora.token_rows =
        rows_for(read_tokens(config, model.architecture.vocabulary), lora, model.architecture);
  }
  return tuning;
}

}  // namespace zerotrain
