#include "runtime/config/trainer/arguments.h"

#include <array>

#include "core/yaml.h"
#include "runtime/config/key_check.h"
#include "runtime/config/trainer/table.h"

namespace zerotrain {
namespace {

constexpr const char* kTrainerGuide = "docs/start/from-trl.md";

std::string with_underscores(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

bool is_own_flag(const std::string& name) {
  return std::ranges::any_of(all_flags(),
                             [&](const Flag& flag) { return with_underscores(flag.name) == name; });
}

// The Trainer's parser also takes "no_" before the name of a switch.
std::optional<std::string> negated_by(const std::string& name) {
  if (!name.starts_with("no_") || trainer_table().contains(name) || is_own_flag(name) ||
      !trainer_table().contains(name.substr(3)))
    return std::nullopt;
  return name.substr(3);
}

// As the Trainer's parser reads it.
std::optional<bool> as_switch(const Json& value) {
  const std::string word = lowercase(as_typed(value));
  for (const char* yes : {"true", "t", "yes", "y", "1"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"false", "f", "no", "n", "0"}) {
    if (word == no) return false;
  }
  return std::nullopt;
}

bool has_any(const Json& file, std::initializer_list<const char*> keys) {
  return std::ranges::any_of(keys, [&](const char* key) { return file.contains(key); });
}

void refuse_other_trainers(const Json& values, const Path& file) {
  if (values.contains("compute_environment")) {
    throw InputError(
        "{} is Accelerate's file, which zerotrain does not need. Give --nproc and --stage, or a "
        "DeepSpeed config",
        file.string());
  }
  const bool is_axolotl = values.contains("base_model") &&
                          has_any(values, {"datasets", "sequence_len", "micro_batch_size"});
  const bool is_llama_factory = has_any(values, {"finetuning_type", "cutoff_len"});
  if (!is_axolotl && !is_llama_factory) return;
  throw InputError(
      "{} is a file of {}'s, and zerotrain reads only DeepSpeed's and TRL's. {} has a table of its "
      "keys and zerotrain's flags",
      file.string(), is_axolotl ? "axolotl" : "LLaMA-Factory", kTrainerGuide);
}

// The two kinds of file share a few keys, such as gradient_accumulation_steps.
bool is_for_the_trainer(const Json& values) {
  const auto is_deepspeeds = [](const std::string& key) {
    const auto within = known_keys().lower_bound(key + '.');
    return known_keys().contains(key) ||
           (within != known_keys().end() && within->first.starts_with(key + '.'));
  };
  bool has_own_key = false;
  for (const auto& [key, value] : values.items()) {
    const bool is_trainers = trainer_table().contains(key);
    if (is_deepspeeds(key) && (!is_trainers || value.is_object())) return false;
    has_own_key |= is_trainers && !is_deepspeeds(key);
  }
  return has_own_key;
}

// The arguments in the file; null for a DeepSpeed config, which is always JSON.
Json read_arguments(const Path& file) {
  const std::string extension = lowercase(file.extension().string());
  const bool is_yaml = extension == ".yaml" || extension == ".yml";
  const Json values = is_yaml
                          ? parse_yaml(read_text_file(file, kLargestHandWrittenFile), file.string())
                          : read_json_object(file, /*hand_written=*/true);
  if (!values.is_object())
    throw InputError(
        "{} must map the Trainer's arguments to values, as in \"learning_rate: 1.0e-5\"",
        file.string());
  refuse_other_trainers(values, file);
  return is_yaml || is_for_the_trainer(values) ? values : Json();
}

}  // namespace

bool is_trainer_argument(const std::string& flag) {
  const std::string name = with_underscores(flag);
  return trainer_table().contains(name) || negated_by(name);
}

bool has_trainer_arguments(const Settings& settings) {
  return TrainerArguments::find(settings).has_value();
}

std::optional<TrainerArguments> TrainerArguments::find(const Settings& settings) {
  const Json in_file = settings.config_file ? read_arguments(*settings.config_file) : Json();
  const auto is_only_the_trainers = [](const auto& flag) {
    return is_trainer_argument(flag.first) && !is_own_flag(with_underscores(flag.first));
  };
  if (in_file.is_null() && std::ranges::none_of(settings.flags, is_only_the_trainers))
    return std::nullopt;

  TrainerArguments arguments;
  arguments.own_ = settings;
  arguments.own_.flags.clear();
  if (!in_file.is_null()) {
    arguments.file_ = std::exchange(arguments.own_.config_file, std::nullopt);
    arguments.values_ = in_file;
  }
  for (const auto& [name, values] : settings.flags) arguments.add_flag(name, values);
  if (const Json deepspeed = arguments.take("deepspeed"); !deepspeed.is_null()) {
    if (arguments.own_.config_file || !settings.config_json.empty())
      throw InputError("--config and --deepspeed both give a DeepSpeed config. Keep one");
    if (deepspeed.is_string()) {
      arguments.own_.config_file = deepspeed.get<std::string>();
    } else {
      arguments.own_.config_json = deepspeed.dump();
    }
  }
  return arguments;
}

// A flag that both have is the Trainer's, except for zerotrain's own spellings of --dtype.
void TrainerArguments::add_flag(const std::string& flag, const std::vector<std::string>& values) {
  const std::string name = with_underscores(flag);
  const bool is_own_value =
      values.size() == 1 && ((name == "dtype" && values[0].size() == 4 && values[0] != "auto") ||
                             (name == "chat_template" && values[0].find('{') == std::string::npos));
  if (is_own_value || (is_own_flag(name) && !trainer_table().contains(name))) {
    std::string own = name;
    std::ranges::replace(own, '_', '-');
    own_.flags[own] = values;
    return;
  }
  const std::optional<std::string> negated = values.empty() ? negated_by(name) : std::nullopt;
  values_[negated.value_or(name)] = values.empty()       ? Json(!negated)
                                    : values.size() == 1 ? Json(values[0])
                                                         : Json(values);
  typed_.insert(negated.value_or(name));
}

const Json& TrainerArguments::peek(const std::string& name) const {
  static const Json kAbsent;
  const auto found = values_.find(name);
  return found == values_.end() || *found == "None" ? kAbsent : *found;
}

std::string TrainerArguments::origin_of(const std::string& name) const {
  return is_on_command_line(name) || !file_ ? "--" + name
                                            : formatted("{}: {}", file_->string(), name);
}

Json TrainerArguments::take(const std::string& name) {
  used_.insert(name);
  return peek(name);
}

std::optional<bool> TrainerArguments::take_switch(const std::string& name) {
  const Json value = take(name);
  if (!value.is_null() && !as_switch(value)) refuse(name, "it must be true or false");
  return as_switch(value);
}

std::optional<double> TrainerArguments::take_number(const std::string& name) {
  const Json value = take(name);
  if (!value.is_null() && !as_number(value)) refuse(name, "it must be a number");
  return as_number(value);
}

std::optional<std::string> TrainerArguments::take_word(const std::string& name) {
  const Json value = take(name);
  if (value.is_null()) return std::nullopt;
  return lowercase(as_typed(value.is_array() && value.size() == 1 ? value[0] : value));
}

// Iterating a null gives nothing, and a string gives itself.
std::vector<std::string> TrainerArguments::take_list(const std::string& name) {
  std::vector<std::string> words;
  for (const Json& item : take(name))
    words.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  return words;
}

Json TrainerArguments::take_structure(const std::string& name) {
  const Json value = take(name);
  Json parsed = value.is_string()
                    ? Json::parse(value.get<std::string>(), nullptr, /*allow_exceptions=*/false)
                    : value;
  if (parsed.is_null() || parsed.is_structured()) return parsed;
  refuse(name, "it must be a mapping or a list, or that as JSON text");
  return nullptr;
}

void TrainerArguments::refuse(const std::string& name, std::string_view reason) {
  used_.insert(name);
  refusals_.push_back(formatted("{} is {}; {}", origin_of(name),
                                peek(name).is_string() ? as_typed(peek(name)) : excerpt(peek(name)),
                                reason));
}

void TrainerArguments::conclude(const std::vector<const AnySetting*>& settings, Log& log) {
  std::vector<std::string> known;
  for (const auto& [name, argument] : trainer_table()) known.push_back(name);
  for (const Flag& flag : all_flags()) known.emplace_back(flag.name);
  std::vector<std::string> idle;
  for (const auto& [name, value] : values_.items()) {
    if (used_.contains(name) || peek(name).is_null()) continue;
    const auto found = trainer_table().find(name);
    if (found == trainer_table().end()) {
      // Its value is not shown, since it may be a secret.
      const std::optional<std::string> nearest = nearest_word(name, known);
      refusals_.push_back(formatted("{} is unknown; {}", origin_of(as_typed(name)),
                                    is_own_flag(name)
                                        ? "zerotrain's own flags go on the command line"
                                    : nearest ? formatted("did you mean {}?", *nearest)
                                              : "remove it"));
    } else if (const auto& [use, usual] = found->second;
               use != TrainerArgument::Use::kOnlyDefault) {
      idle.push_back(name);
    } else if (const bool is_usual = lowercase(as_typed(value)) == usual || value.empty() ||
                                     (as_number(value) && as_number(value) == as_number(usual)) ||
                                     (as_switch(value) && as_switch(value) == as_switch(usual));
               !is_usual) {
      refuse(name, usual == "none" || usual == "false" || usual == "0"
                       ? "zerotrain does not implement this. Remove it"
                       : "zerotrain implements only " + usual);
    }
  }
  for (const AnySetting* setting : settings) {
    try {
      if (setting->is_imposed()) setting->check();
    } catch (const InputError& error) {
      refusals_.emplace_back(error.what());
    }
  }
  if (refusals_.size() == 1) throw InputError("{}", refusals_[0]);
  if (!refusals_.empty())
    throw InputError("{} are refused:\n  {}", counted(std::ssize(refusals_), "argument"),
                     join(refusals_, "\n  "));
  if (!idle.empty()) log.note("these arguments have no effect in this run: " + join(idle));
  if (as_switch(peek("push_to_hub")).value_or(false))
    log.warning(
        "zerotrain does not push to the hub. Upload the model afterwards, with `hf upload`");
}

}  // namespace zerotrain
