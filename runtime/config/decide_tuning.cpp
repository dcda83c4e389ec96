// The flags for training only part of a model.
#include <sstream>

#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

// The distinct words of a setting, which may be separated by commas or spaces.
std::vector<std::string> words_in(const RunConfig::Verbatims& setting, std::string_view wanted) {
  if (!setting.given()) return {};
  std::vector<std::string> all;
  for (std::string list : *setting) {
    std::ranges::replace(list, ',', ' ');
    std::istringstream words(list);
    for (std::string word; words >> word;) {
      if (std::ranges::count(all, word) == 0) all.push_back(word);
    }
  }
  if (all.empty()) setting.reject(formatted("it must name {}", wanted));
  return all;
}

std::vector<std::string> lora_targets(const RunConfig& config, const ModuleNames& names) {
  std::vector<std::string> targets = words_in(config.lora_targets, "a module, such as q_proj");
  // PEFT's and LLaMA-Factory's words for the default.
  if (targets.size() == 1 && (targets[0] == "all-linear" || targets[0] == "all")) return {};
  return targets.size() == 1 && targets[0] == "peft" ? names.peft_targets : targets;
}

std::vector<int64_t> trainable_tokens(const RunConfig& config, int64_t vocabulary) {
  const std::string wanted = formatted("token ids below {}, or be none", vocabulary);
  const std::vector<std::string> words = words_in(config.trainable_tokens, wanted);
  if (words.size() == 1 && lowercase(words[0]) == "none") return {};
  std::set<int64_t> ids;
  for (const std::string& word : words) {
    const int64_t id = parse_count(word).value_or(vocabulary);
    if (id >= vocabulary) config.trainable_tokens.reject("it must name " + wanted);
    ids.insert(id);
  }
  return {ids.begin(), ids.end()};
}

std::optional<LoraOptions> decide_new_adapter(RunConfig& config, const Architecture& architecture) {
  if (!config.lora_rank.given()) {
    refuse_all("it needs --lora-rank", config.lora_alpha, config.lora_targets, config.lora_dropout,
               config.modules_to_save, config.trainable_tokens, config.use_rslora);
    return std::nullopt;
  }
  LoraOptions lora{.rank = *config.lora_rank,
                   .alpha = config.lora_alpha.decide(static_cast<double>(2 * *config.lora_rank)),
                   .targets = lora_targets(config, architecture.names),
                   .rank_stabilized = *config.use_rslora,
                   .saved_modules = words_in(config.modules_to_save, "a module, such as lm_head")};
  std::ranges::replace(lora.saved_modules, std::string("lm_head"), architecture.names.head);
  std::ranges::sort(lora.saved_modules);
  return lora;
}

}  // namespace

TokenRowIds rows_for(std::vector<int64_t> tokens, const LoraOptions& lora,
                     const StoredModel& model) {
  const ModuleNames& names = model.architecture.names;
  std::erase_if(tokens,
                [&](int64_t id) { return id >= model.new_ids.begin && id < model.new_ids.end; });
  for (int64_t id = model.new_ids.begin; id < model.new_ids.end; ++id) tokens.push_back(id);
  if (tokens.empty() || lora.saved_module_of(names.head + '.') != nullptr) return {};
  if (model.architecture.tied_head) return {{names.embedding, tokens}};
  // PEFT follows the base model's config, and would tie the head's rows to the embedding's.
  if (model.untied) return {{names.head, tokens}};
  return {{names.embedding, tokens}, {names.head, tokens}};
}

void check_new_rows_train(const RunConfig& config, const StoredModel& stored, const Model& model,
                          const Tuning& tuning) {
  if (stored.new_ids.empty()) return;
  const ModuleNames& names = stored.architecture.names;
  const TokenRowIds rows = tuning.lora.value_or(LoraOptions()).token_rows;
  for (const TensorSpec& tensor : tensors_of(model)) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind(".weight"));
    if (tensor.trainable || (module != names.embedding && module != names.head) ||
        (rows.contains(module) && std::ranges::count(rows.at(module), stored.new_ids.end - 1) > 0))
      continue;
    throw InputError("the new tokens' rows of {} would not train. {}", module,
                     stored.adapter          ? "Consolidate the adapter first"
                     : config.freeze.given() ? "Take it out of --freeze"
                                             : formatted("Give --modules-to-save {},lm_head",
                                                         kind_of(names.embedding)));
  }
}

Tuning decide_tuning(RunConfig& config, StoredModel& model, bool training) {
  Tuning tuning{.lora = model.adapter ? std::optional(model.adapter->options) : std::nullopt,
                .quantize = config.quantize_base.value_or("none") == "nf4",
                .inference = !training,
                .fp8 = training && *config.fp8};
  if (!training) return tuning;
  double& balancing = model.architecture.balancing_weight;
  if (model.architecture.expert_tensors()) {
    balancing = config.router_aux_loss.decide(balancing);
  } else {
    config.router_aux_loss.refuse("this model has no experts. Leave it out");
  }
  if (*config.from_scratch) {
    refuse_all("it needs pretrained weights. Leave out --from-scratch", config.lora_rank,
               config.freeze, config.adapter);
  }
  if (model.adapter && !model.adapter->tables.empty()) {
    throw InputError(
        "the adapter has a resized embedding of its own, which a new adapter would lack. Merge it "
        "with `zerotrain consolidate`, and train that");
  }
  if (tuning.lora) {
    constexpr std::string_view kDecided =
        "the adapter that is given decides what trains. Leave the flag out, or consolidate the "
        "adapter first";
    refuse_all(kDecided, config.lora_rank, config.lora_alpha, config.lora_targets,
               config.modules_to_save, config.freeze);
    if (!tuning.lora->token_rows.empty()) config.trainable_tokens.refuse(kDecided);
  } else {
    tuning.freeze = *config.freeze;
    tuning.lora = decide_new_adapter(config, model.architecture);
  }
  if (!tuning.lora) return tuning;
  LoraOptions& lora = *tuning.lora;
  // An objective that refuses --lora-dropout must not find the adapter's dropout in its recorded
  // config.
  if (!traits_of(*config.objective).needs_exact_log_probabilities || config.lora_dropout.given())
    lora.dropout = config.lora_dropout.decide(lora.dropout);
  if (unties(lora, model.architecture)) model.untie();
  if (lora.token_rows.empty()) {
    lora.token_rows =
        rows_for(trainable_tokens(config, model.architecture.vocabulary), lora, model);
  }
  return tuning;
}

}  // namespace zerotrain
