#include "runtime/config/decide_generation.h"

#include "checkpoint/pretrained/model_description.h"
#include "core/regex.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

// What transformers takes if a file samples and names no top_k.
constexpr int64_t kUsualTopK = 50;

bool has_no_effect(const std::string& key, const Json& value) {
  return value == false || value == Json::array() ||
         is_ascii_match(key, "_.*|.*_token_id|transformers_version|use_cache|cache_.*|output_.*") ||
         (value == 1 &&
          is_ascii_match(
              key,
              "num_beam.*|num_return_sequences|typical_p|(length|encoder_repetition)_penalty")) ||
         (value == 0 && is_ascii_match(key, "min_.*|.*_ngram_size|.*_cutoff|diversity_penalty"));
}

void check_stop_texts(const GenerationSettings& settings) {
  if (std::ranges::count(settings.stop_texts, "") > 0)
    throw InputError("a stop text is empty, and would end every answer at once. Leave it out");
}

// The model's generation_config.json. Each setting is taken out as it is read.
class ModelDefaults {
 public:
  explicit ModelDefaults(const CompanionFiles& files) : file_(files.find(kGenerationConfig)) {
    if (file_) unread_ = read_json_object(*file_);
  }

  Json take(const char* key) {
    Json value = unread_.value(key, Json());
    unread_.erase(key);
    return value;
  }

  // The flag's value, or else the file's if it `applies`. The file's must suit the flag.
  template <class Value, Type kType>
  std::optional<Value> choose(const Setting<Value, kType>& flag, const char* key,
                              bool applies = true) {
    Json value = take(key);
    if (flag.given() || !applies || value.is_null()) return flag.if_given();
    used_.push_back(formatted("{} {}", key, excerpt(value)));
    if (kType == Type::kTexts && value.is_string()) value = Json::array({value});
    try {
      return *flag.with(reading_json(*file_, [&] { return value.get<Value>(); }));
    } catch (const InputError&) {
      throw InputError("{} has {}, and it must be {}. Correct it, or give --{}", file_->string(),
                       used_.back(), flag.what_it_takes(), flag.flag().name);
    }
  }

  void tell(Log& log) const {
    if (!used_.empty()) log.note(formatted("{} sets {}", kGenerationConfig, join(used_)));
    std::vector<std::string> unused;
    for (const auto& [key, value] : unread_.items()) {
      if (!value.is_null() && !has_no_effect(key, value)) unused.push_back(excerpt(key));
    }
    if (!unused.empty())
      log.note(formatted("these settings of {} are not implemented, and not used: {}",
                         kGenerationConfig, join(unused)));
  }

 private:
  std::optional<Path> file_;
  Json unread_ = Json::object();
  std::vector<std::string> used_;
};

}  // namespace

GenerationSettings decide_generation(const RunConfig& config, const CompanionFiles& files,
                                     Log& log) {
  ModelDefaults model(files);
  const bool model_samples = model.take("do_sample") == true;
  const int64_t answers = config.num_generations.value_or(1);
  const bool flags_sample = config.top_k.value_or(0) > 0 || config.top_p.value_or(1) < 1 ||
                            config.min_p.value_or(0) > 0 || answers > 1;
  const double temperature =
      model.choose(config.temperature, "temperature", model_samples || flags_sample)
          .value_or(model_samples || flags_sample ? 1 : 0);
  const bool samples = temperature > 0;
  GenerationSettings settings{
      .sampling =
          {model.choose(config.repetition_penalty, "repetition_penalty").value_or(1), temperature,
           model.choose(config.top_k, "top_k", samples).value_or(model_samples ? kUsualTopK : 0),
           model.choose(config.top_p, "top_p", samples).value_or(1),
           model.choose(config.min_p, "min_p", samples).value_or(0),
           static_cast<uint64_t>(*config.seed)},
      .max_new_tokens = model.choose(config.max_new_tokens, "max_new_tokens"),
      .stop_texts = model.choose(config.stop, "stop_strings").value_or(std::vector<std::string>()),
      .answers = answers};
  check_stop_texts(settings);
  if (std::ranges::any_of(*config.stop, [](const std::string& text) {
        return text.find("\\n") != std::string::npos;
      }))
    log.note(
        R"(--stop takes \n as a backslash and an n. For a line break, write $'\n' in the shell)");
  if (answers > 1 && !samples)
    log.note("at a temperature of 0, all the answers to a prompt are the same");
  if (model_samples && samples && !config.temperature.given())
    log.note(formatted("{} asks for sampling; --temperature 0 is greedy", kGenerationConfig));
  model.tell(log);
  return settings;
}

GenerationSettings decide_rollouts(RunConfig& config, int64_t usual_answers) {
  constexpr int64_t kUsualLimit = 512;  // TRL's
  GenerationSettings settings{
      .sampling = {config.repetition_penalty.value_or(1), config.temperature.decide(1),
                   config.top_k.value_or(0), config.top_p.value_or(1), config.min_p.value_or(0)},
      .max_new_tokens = config.max_new_tokens.decide(kUsualLimit),
      .stop_texts = *config.stop,
      .answers = config.num_generations.decide(usual_answers)};
  check_stop_texts(settings);
  return settings;
}

}  // namespace zerotrain
