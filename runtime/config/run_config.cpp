#include "runtime/config/run_config.h"

#include <charconv>
#include <cmath>

#include "runtime/config/key_check.h"
#include "runtime/config/trainer/translation.h"
#include "runtime/pricing/hardware.h"

namespace zerotrain {
namespace {

// A flag's value as a config holds it: true, a string or a list.
Json value_of_flag(const std::string& name, const std::vector<std::string>& values) {
  const std::span<const Flag> flags = all_flags();
  const auto flag = std::ranges::find(flags, name, &Flag::name);
  if (flag == flags.end()) {
    std::vector<std::string> names(flags.size());
    std::ranges::transform(flags, names.begin(), &Flag::name);
    const std::optional<std::string> nearest = nearest_word(name, names);
    throw InputError("there is no flag {}{}", name,
                     nearest ? formatted("; did you mean {}?", *nearest) : "");
  }
  if (std::string_view(flag->value).ends_with("...")) return values;
  if (values.size() == 1) return values[0];
  if (values.empty() && *flag->value == '\0') return true;
  throw InputError("--{} takes one value", name);
}

void apply_assignment(Document& document, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw InputError("--set {} must have the form key=value, such as zero_optimization.stage=3",
                     assignment);
  }
  const std::string key = current_key_name(assignment.substr(0, equals));
  const std::string text = assignment.substr(equals + 1);
  const bool is_json =
      text.starts_with('{') || text.starts_with('[') || (!text.empty() && Json::accept(text));
  document.impose(key, is_json ? parse_json(text, {"--set " + key}) : Json(text), "--set " + key);
}

// A setting's config keys. Its flag's key comes last, and overrides the DeepSpeed key.
std::vector<std::string> keys_of(const AnySetting& setting) {
  if (setting.flag().name == nullptr) return {setting.key()};
  return {setting.key(), flag_key(setting.flag().name)};
}

void erase_autos(Json& section) {
  for (auto entry = section.begin(); entry != section.end();) {
    if (entry->is_object()) erase_autos(*entry);
    entry = *entry == "auto" ? section.erase(entry) : std::next(entry);
  }
}

}  // namespace

Rules RunConfig::of(std::vector<std::string> types, Json fallback, Bounds bounds) {
  return {.fallback = std::move(fallback),
          .bounds = bounds,
          .types = std::move(types),
          .resume = kUntilFinished};
}

std::vector<std::string> RunConfig::gpu_names() {
  std::vector<std::string> names;
  for (const pricing::Hardware& each : pricing::all_hardware()) names.emplace_back(each.name);
  return names;
}

RunConfig::RunConfig() = default;

RunConfig::RunConfig(const Settings& given, Log& log) : RunConfig() {
  std::optional<TrainerArguments> trainer = TrainerArguments::find(given);
  const Settings& settings = trainer ? trainer->own_settings() : given;
  file = settings.config_file;
  Document document(settings);
  rename_old_keys(document);
  const Document as_written = document;
  const Translation translation = trainer ? translate(*trainer, document, log) : Translation();
  for (const std::string& assignment : settings.assignments) apply_assignment(document, assignment);
  rename_old_keys(document);
  for (const auto& [name, values] : settings.flags) {
    const Json value = value_of_flag(name, values);
    note_replacement("--" + name, flag_key(name), document.value(flag_key(name)), value, log);
    document.impose(flag_key(name), value, "--" + name);
  }
  parameter_error_ = check_keys(document, log);
  for (const AnySetting* setting : all()) {
    for (const std::string& key : keys_of(*setting)) {
      const Json& written = as_written.value(key);
      const Json& value = document.value(key);
      const bool is_imposed = !document.origin_of(key).flag.empty();
      if (setting->type() == Type::kSection ? is_imposed && value.is_null()
                                            : is_imposed || value != written)
        on_command_line.insert(setting->key());
      if (is_decided(written)) in_file[setting->key()] = written;
    }
  }
  if (trainer) {
    arguments_file = trainer->file();
    answers_on_a_rank = translation.answers_on_a_rank;
    by_default = apply_defaults(translation, document, log);
  }
  fill_from(document, log);
  if (trainer) trainer->conclude(all(), log);
}

void RunConfig::inherit(const AnySetting& recorded, const std::string& origin) {
  impose(recorded, origin);
  inherited_.insert(recorded.key());
}

// DeepSpeed writes 0 for no tensor parallelism.
Grid RunConfig::grid() const {
  const auto size = [](const Integer& setting) { return std::max(static_cast<int>(*setting), 1); };
  return {size(tensor_size), size(sequence_size), *expert_parallel ? size(expert_size) : 1};
}

void RunConfig::check_flags(unsigned command) const {
  for (const AnySetting* setting : all()) {
    if ((setting->flag().commands & command) != 0) setting->check();
  }
}

void RunConfig::check_parameter_names() const {
  if (!parameter_error_.empty()) throw InputError("{}", parameter_error_);
}

void RunConfig::drop_other_schedulers_parameters() {
  for (AnySetting* setting : members()) {
    if (setting->key().starts_with(scheduler.key()) && !setting->is_parameter_of(*scheduler_type))
      setting->reset();
  }
}

RunConfig RunConfig::without_launch_flags() const {
  RunConfig copy = *this;
  for (AnySetting* setting : copy.members()) {
    if ((setting->flag().commands & command::kLaunch) != 0) setting->reset();
  }
  return copy;
}

Json RunConfig::record() const {
  Json json = written_out(/*as_record=*/true).root();
  erase_autos(json);
  return json;
}

Json RunConfig::facts_to_agree_on() const {
  Json facts = leaves_of(written_out(/*as_record=*/false).root());
  for (const AnySetting* setting : all()) {
    const Hosts hosts = setting->rules().hosts;
    if (hosts == kOwn) facts.erase(setting->key());
    if (hosts == kOwnPath && facts.contains(setting->key())) facts[setting->key()] = "given";
  }
  return facts;
}

void RunConfig::check_nothing_changes(const Json& earlier_record, bool is_exported,
                                      bool has_checkpoint) const {
  const Json then = leaves_of(earlier_record);
  const Json now = leaves_of(record());
  const auto in = [](const Json& leaves, const AnySetting& setting) {
    return leaves.value(setting.key(), Json());
  };
  const auto same = [&](const AnySetting& setting) {
    return in(then, setting) == in(now, setting);
  };
  for (const AnySetting* setting : all()) {
    const Resume rule = setting->rules().resume;
    const bool is_bound = rule == kUntilFinished || (rule == kUntilExported && is_exported) ||
                          (rule == kUntilFinishedHere && same(nproc) && same(device)) ||
                          ((rule == kNever || rule == kChangesSamples) && !has_checkpoint);
    const Json earlier = in(then, *setting);
    const Json value = in(now, *setting);
    const bool is_new_default = earlier.is_null() && (value == false || value == 0);
    // Older records hold the number of warm-up steps where the user gave a fraction.
    const bool was_counted = setting == &warmup_steps && earlier >= 1 && value > 0 && value < 1;
    if (!is_bound || value.is_null() || value == earlier || is_new_default || was_counted ||
        is_inherited(*setting))
      continue;
    setting->reject(
        formatted("the run is finished, {}, so this would have no effect. {}",
                  earlier.is_null() ? "without it" : "with " + as_typed(earlier),
                  rule == kUntilExported
                      ? "Leave it out; `zerotrain consolidate` writes another type"
                      : "Raise --epochs or --max-steps to go on, or choose another --output"));
  }
}

std::vector<double> numbers_in(const RunConfig::Verbatims& list) {
  std::vector<double> numbers;
  for (const std::string& word : split(join(*list, ","), ',')) {
    if (word.empty()) continue;
    double& number = numbers.emplace_back();
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error != std::errc() || *end != '\0' || std::abs(number) >= 1e15) number = NAN;
  }
  return numbers;
}

const RunConfig& declared_settings() {
  static const RunConfig kTable;
  return kTable;
}

}  // namespace zerotrain
