#include "runtime/config/inheritance.h"

#include <array>

namespace zerotrain {
namespace {

template <class... Settings>
bool is_among(const AnySetting& setting, const Settings&... others) {
  return ((setting.key() == others.key()) || ...);
}

bool is_batch_size(const AnySetting& setting) {
  const RunConfig& table = declared_settings();
  return is_among(setting, table.micro_batch, table.grad_accum, table.global_batch);
}

// Whether a setting is recorded as the user gave it. A run derives these settings from its ranks,
// its memory or its model, and a resumed run must derive them again.
bool is_recorded_as_given(const AnySetting& setting) {
  const RunConfig& table = declared_settings();
  return is_batch_size(setting) ||
         is_among(setting, table.seq_len, table.revision, table.lora_dropout);
}

bool is_glob(const std::string& name) { return name.find_first_of("*?[") != std::string::npos; }

// A resumed run may start in another working directory. Hub names stay as they are.
Json with_absolute_paths(Json names) {
  for (Json& entry : names) {
    const Path path = as_typed(entry);
    std::error_code missing;
    if (exists(path, missing) || is_glob(path)) entry = absolute(path).string();
  }
  return names;
}

// The first path that cannot be read again, because the file is gone or was a pipe.
std::optional<std::string> first_unreadable(const Json& names) {
  for (const Json& entry : names) {
    const Path path = as_typed(entry);
    std::error_code missing;
    if (path.is_absolute() && !is_glob(path) && !is_regular_file(path, missing) &&
        !is_directory(path, missing))
      return path;
  }
  return std::nullopt;
}

std::string label_of(const AnySetting& setting) {
  return setting.flag().name != nullptr ? formatted("--{}", setting.flag().name) : setting.key();
}

class Inheritance {
 public:
  Inheritance(const RunConfig& now, const Json& record, const Grouping& batch, Log& log)
      : now_(now),
        then_({.config_json = record.at("values").dump()}, log),
        file_then_(record.at("config_file")),
        batch_(batch),
        log_(log) {}

  void apply_to(RunConfig& config) const {
    if (changes_kind_of_data())
      log_.note("the objective has changed, so only the checkpoint's model settings are kept");
    const Json values = leaves_of(then_.record());
    std::vector<std::string> taken;
    for (const AnySetting* setting : then_.all()) {
      if (!is_taken(*setting)) continue;
      const Json value = setting->given() ? values.value(setting->key(), Json()) : Json();
      if (setting->rules().hosts == Hosts::kOwnPath && !can_be_read(*setting, value)) continue;
      config.inherit(*setting, "the checkpoint's " + label_of(*setting));
      if (is_worth_naming(*setting, value))
        taken.push_back(label_of(*setting) + (value == true ? "" : " " + as_typed(value)));
    }
    if (now_.by_default.contains(config.scheduler_type.key()) && !config.scheduler_type.given())
      config.scheduler.reset();
    if (!taken.empty()) log_.note("as in the checkpoint's run: " + join(taken));
    if (changes_kind_of_data() && config.scheduler_type.given() &&
        config.total_num_steps.is_parameter_of(*config.scheduler_type)) {
      config.scheduler_type.reject(
          "its decay would count the steps of the earlier objective too. Start a new run in "
          "another "
          "--output, with the checkpoint as its --model");
    }
    if (!changes_kind_of_data() && !changes_batch()) config.kept_batch = batch_;
    config.in_file = file_then_;
    config.in_file.update(now_.in_file);
  }

 private:
  // Whether the user gives the setting anew. `--set KEY=null` counts, for the key or its section.
  bool is_new(const AnySetting& setting) const {
    const std::string& key = setting.key();
    const auto covers = [&](const std::string& name) {
      return key == name || key.starts_with(name + '.');
    };
    return std::ranges::any_of(now_.on_command_line, covers) ||
           (now_.in_file.contains(key) && now_.in_file[key] != file_then_.value(key, Json()));
  }

  template <class Setting>
  bool changes(Setting RunConfig::* setting) const {
    return is_new(now_.*setting) && (now_.*setting).if_given() != (then_.*setting).if_given();
  }

  template <class Setting>
  const Setting& in_effect(Setting RunConfig::* setting) const {
    return is_new(now_.*setting) ? now_.*setting : then_.*setting;
  }

  bool changes_folder(RunConfig::Text RunConfig::* setting) const {
    std::error_code missing;
    return changes(setting) && !equivalent(Path((now_.*setting).value_or("")),
                                           Path((then_.*setting).value_or("")), missing);
  }

  // Whether the objective changes among given answers, preference pairs and prompts with rewards.
  bool changes_kind_of_data() const {
    const ObjectiveTraits& now = traits_of(*in_effect(&RunConfig::objective));
    const ObjectiveTraits& then = traits_of(*then_.objective);
    return now.takes_pairs != then.takes_pairs || now.takes_rewards != then.takes_rewards;
  }

  // Whether the user asks for other batch sizes. Repeating the earlier flags on another number of
  // ranks does not, and neither does passing OUT/config.json.
  bool changes_batch() const {
    const auto changes_from = [&](RunConfig::Integer RunConfig::* size, int64_t decided) {
      return changes(size) && (now_.*size).if_given() != decided;
    };
    return changes_from(&RunConfig::micro_batch, batch_.shape.micro_batch) ||
           changes_from(&RunConfig::grad_accum, batch_.shape.accumulation) ||
           changes_from(&RunConfig::global_batch, batch_.step_samples());
  }

  // Whether the checkpoint's `size` is needed to complete new batch sizes: two decide the third.
  bool completes_new_batch(const AnySetting& size) const {
    constexpr std::array kSizes = {&RunConfig::global_batch, &RunConfig::micro_batch,
                                   &RunConfig::grad_accum};
    const auto known =
        std::ranges::count_if(kSizes, [&](auto member) { return (now_.*member).given(); });
    for (const auto member : kSizes) {
      if (known < 2 && !(now_.*member).given() && (then_.*member).given())
        return is_among(size, then_.*member);
    }
    return false;
  }

  // Whether the setting's recorded value is obsolete, because the user changed one that it depends
  // on.
  bool is_displaced(const AnySetting& setting) const {
    using Config = RunConfig;
    const Config& table = then_;
    // Another --model may be the checkpoint itself, which brings its adapter and its tokens.
    if (setting.rules().resume == Resume::kNever)
      return changes_folder(&Config::model) || changes_folder(&Config::adapter);
    if (changes_kind_of_data())
      return !is_among(setting, table.quantize_base, table.chat_template, table.chat_template_text,
                       table.eos_token, table.chat_template_kwargs);
    if (is_batch_size(setting)) return changes_batch() && !completes_new_batch(setting);
    if (is_among(setting, table.beta, table.simpo_gamma, table.teacher, table.quantize_teacher,
                 table.divergence, table.on_policy, table.temperature))
      return changes(&Config::objective);
    if (is_among(setting, table.chat, table.system, table.max_new_tokens, table.num_generations,
                 table.top_k, table.top_p, table.min_p, table.repetition_penalty, table.stop,
                 table.log_completions))
      return changes(&Config::objective) || changes(&Config::on_policy);
    if (is_among(setting, table.reward_weights))
      return is_new(table.reward) && (*now_.reward).size() != (*then_.reward).size();
    if (is_among(setting, table.reference))
      return !traits_of(*in_effect(&Config::objective)).may_have_reference() ||
             in_effect(&Config::beta).if_given() == 0;
    if (is_among(setting, table.max_steps, table.epochs))
      return changes(&Config::max_steps) || changes(&Config::epochs);
    if (is_among(setting, table.eval_data, table.eval_split))
      return (changes(&Config::eval_data) && then_.eval_split.given()) ||
             changes(&Config::eval_split);
    if (is_among(setting, table.dtype, table.bf16, table.fp16, table.autocast,
                 table.autocast_dtype))
      return is_new(table.dtype) || changes(&Config::bf16) || changes(&Config::fp16) ||
             is_new(table.autocast) || is_new(table.autocast_dtype);
    if (setting.key().starts_with(table.optimizer.key()))
      return !setting.is_parameter_of(*in_effect(&Config::optimizer_type));
    return setting.given() &&
           !setting.is_parameter_of(in_effect(&Config::scheduler_type).value_or(""));
  }

  bool is_taken(const AnySetting& setting) const {
    if (!changes_results(setting) || is_new(setting)) return false;
    // A value in the config file, or a default of the Trainer's, that the checkpoint's run did not
    // use stays unused.
    return (setting.given() || now_.in_file.contains(setting.key()) ||
            now_.by_default.contains(setting.key())) &&
           !is_displaced(setting);
  }

  bool can_be_read(const AnySetting& setting, const Json& names) const {
    const std::optional<std::string> name = first_unreadable(names);
    if (name) {
      log_.warning(formatted("the checkpoint's run had {} {}, which cannot be read again",
                             label_of(setting), *name));
    }
    return !name;
  }

  bool is_worth_naming(const AnySetting& setting, const Json& value) const {
    return !value.is_null() && value != false && value != 0 && value != setting.rules().fallback &&
           value != now_.in_file.value(setting.key(), Json());
  }

  const RunConfig& now_;
  RunConfig then_;
  Json file_then_;
  Grouping batch_;
  Log& log_;
};

}  // namespace

// A finished run lets its length and its validation change, though they change results.
bool changes_results(const AnySetting& setting) {
  const RunConfig& table = declared_settings();
  return setting.rules().resume != Resume::kFree || is_batch_size(setting) ||
         is_among(setting, table.max_steps, table.epochs, table.eval_data, table.eval_steps,
                  table.patience);
}

Json settings_to_record(const RunConfig& given, const RunConfig& decided) {
  const Json as_given = leaves_of(given.record());
  const Json as_decided = leaves_of(decided.record());
  Document values;
  Json in_file = Json::object();
  for (const AnySetting* setting : decided.all()) {
    if (!changes_results(*setting)) continue;
    const std::string& key = setting->key();
    // A path that came from the config file is read from that file again, in case the project has
    // moved.
    const bool is_path = setting->rules().hosts == Hosts::kOwnPath;
    const bool is_overridden = given.on_command_line.contains(key) || given.is_inherited(*setting);
    if (given.in_file.contains(key) && (!is_path || is_overridden))
      in_file[key] = given.in_file[key];
    const Json value = (is_recorded_as_given(*setting) ? as_given : as_decided).value(key, Json());
    if (value.is_null()) continue;
    values.set(key, is_path ? with_absolute_paths(value) : value);
  }
  return {{"values", values.root()}, {"config_file", in_file}};
}

void inherit_settings(RunConfig& config, const Json& record, const Grouping& batch, Log& log) {
  const RunConfig given = config;
  reading_json("the checkpoint's settings",
               [&] { Inheritance(given, record, batch, log).apply_to(config); });
}

}  // namespace zerotrain
