#include "runtime/config/config.h"

#include <charconv>
#include <cmath>

#include "runtime/config/config_keys.h"
#include "runtime/config/flags.h"

namespace zerotrain {
namespace {

// Past this a double skips whole numbers. DeepSpeed's "no limit" values, such as 2^63 - 1, land
// here.
constexpr double kLargestInteger = 0x1p53;

std::optional<double> as_number(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return std::nullopt;
  const auto& text = value.get_ref<const std::string&>();
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == '\0' && std::isfinite(number) ? std::optional(number)
                                                                       : std::nullopt;
}

bool is_within(double number, Bounds bounds) {
  return (bounds.open_below ? number > bounds.least : number >= bounds.least) &&
         (bounds.open_above ? number < bounds.most : number <= bounds.most);
}

std::string describe(Bounds bounds) {
  std::string text = formatted("{} {}", bounds.open_below ? "above" : "at least", bounds.least);
  if (bounds.most < Bounds().most)
    text += formatted(" and {} {}", bounds.open_above ? "below" : "at most", bounds.most);
  return text;
}

std::pair<std::string_view, std::string_view> split_last(std::string_view key) {
  const size_t dot = key.rfind('.');
  if (dot == std::string_view::npos) return {"", key};
  return {key.substr(0, dot), key.substr(dot + 1)};
}

void assign(Config& config, const std::string& assignment, Log& log) {
  const size_t equals = assignment.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw InputError("--set {} must have the form key=value, such as zero_optimization.stage=3",
                     assignment);
  }
  const std::string key = current_key_name(assignment.substr(0, equals));
  const std::string text = assignment.substr(equals + 1);
  const bool is_json =
      text.starts_with('{') || text.starts_with('[') || (!text.empty() && Json::accept(text));
  config.erase(key);  // overriding is the point here, and needs no note
  config.impose(key, is_json ? parse_json(text, {"--set " + key}) : Json(text), "--set " + key,
                log);
}

Config read_document(const Settings& settings) {
  if (settings.config_file && !settings.config_json.empty())
    throw InputError("the settings have both a config file and its text; give one");
  if (settings.config_file)
    return {read_json_object(*settings.config_file, /*hand_written=*/true),
            settings.config_file->string(), settings.config_file};
  const std::string origin = "the config";
  if (settings.config_json.empty())
    return {{{"zero_optimization", {{"stage", 3}}}, {"bf16", {{"enabled", "auto"}}}}, origin};
  Json document = parse_json(settings.config_json, {.name = origin, .hand_written = true});
  if (!document.is_object())
    throw InputError("{} must be a JSON object, not {}", origin, excerpt(document));
  return {std::move(document), origin};
}

}  // namespace

const Json& Config::value(std::string_view key) const {
  static const Json kAbsent;
  if (key.empty()) return document_;
  const auto [parent, name] = split_last(key);
  const Json& section = value(parent);
  if (section.is_array()) {
    const std::optional<double> index = as_number(name);
    return index && *index >= 0 && *index < static_cast<double>(section.size())
               ? section[static_cast<size_t>(*index)]
               : kAbsent;
  }
  const auto found = section.find(name);
  return found == section.end() ? kAbsent : *found;
}

bool Config::is_decided(std::string_view key) const {
  return !value(key).is_null() && !is_auto(key);
}

void Config::set(std::string_view key, Json new_value) {
  if (!value(key).is_null()) {
    const_cast<Json&>(value(key)) = std::move(new_value);
    return;
  }
  const auto [parent, name] = split_last(key);
  if (!is_decided(parent)) set(parent, Json::object());
  if (!value(parent).is_object()) reject(std::string(parent), "it must be a section, in braces");
  const_cast<Json&>(value(parent))[name] = std::move(new_value);
}

void Config::erase(std::string_view key) {
  const auto [parent, name] = split_last(key);
  if (value(parent).is_object()) const_cast<Json&>(value(parent)).erase(std::string(name));
}

void Config::impose(const std::string& key, Json new_value, const std::string& flag, Log& log) {
  const bool same = value(key) == new_value ||
                    (as_number(new_value) && as_number(new_value) == as_number(value(key)));
  if (is_decided(key) && !same) {
    log.note(formatted("{} sets {} to {}, in place of the config's {}", flag, key,
                       as_typed(new_value), as_typed(value(key))));
  }
  set(key, std::move(new_value));
  flags_[key] = flag;
}

void Config::reject(const std::string& key, std::string_view reason) const {
  if (is_imposed(key))
    throw InputError("{} is {}; {}", flags_.at(key), as_typed(value(key)), reason);
  throw InputError("{}: {} is {}; {}", origin_, key,
                   value(key).is_null() ? "missing" : excerpt(value(key)), reason);
}

double Config::checked_number(const std::string& key, std::optional<double> fallback, Bounds bounds,
                              bool whole) const {
  if (!is_decided(key) && fallback) return *fallback;
  const std::optional<double> given = as_number(value(key));
  if (!given || !is_within(*given, bounds) || (whole && *given != std::floor(*given))) {
    reject(key,
           formatted("it must be a {}, {}", whole ? "whole number" : "number", describe(bounds)));
  }
  return *given;
}

int64_t Config::integer(const std::string& key, std::optional<int64_t> fallback, Bounds bounds) {
  const auto result =
      static_cast<int64_t>(std::min(checked_number(key, fallback, bounds, true), kLargestInteger));
  set(key, result);
  return result;
}

double Config::number(const std::string& key, std::optional<double> fallback, Bounds bounds) {
  const double result = checked_number(key, fallback, bounds, false);
  set(key, result);
  return result;
}

bool Config::boolean(const std::string& key, bool fallback) {
  const std::string word = lowercase(as_typed(is_decided(key) ? value(key) : Json(fallback)));
  if (word != "true" && word != "false" && word != "1" && word != "0")
    reject(key, "it must be true or false");
  set(key, word == "true" || word == "1");
  return value(key);
}

std::string Config::text(const std::string& key, const std::optional<std::string>& fallback) {
  if (!is_decided(key) && fallback) set(key, *fallback);
  if (!value(key).is_string()) reject(key, "it must be a string");
  return value(key);
}

std::vector<std::string> Config::texts(const std::string& key) {
  std::vector<std::string> all;
  // Iterating a null gives nothing, and a string gives itself.
  for (const Json& item : value(key)) {
    if (!item.is_string()) reject(key, "it must be a string or a list of strings");
    all.push_back(item);
  }
  return all;
}

std::string Config::choice(const std::string& key, const std::optional<std::string>& fallback,
                           const std::vector<std::string>& choices) {
  const std::string given = is_decided(key) ? as_typed(value(key)) : fallback.value_or("");
  for (const std::string& candidate : choices) {
    if (lowercase(candidate) != lowercase(given)) continue;
    set(key, candidate);
    return candidate;
  }
  reject(key, "use " + alternatives(choices));
}

std::optional<int64_t> Config::optional_integer(const std::string& key, Bounds bounds) {
  return is_decided(key) ? std::optional(integer(key, std::nullopt, bounds)) : std::nullopt;
}

std::optional<std::string> Config::optional_text(const std::string& key) {
  return value(key).is_null() ? std::nullopt : std::optional(text(key, std::nullopt));
}

Config load_config(const Settings& settings, Log& log) {
  Config config = read_document(settings);
  rename_old_keys(config);
  for (const std::string& assignment : settings.assignments) assign(config, assignment, log);
  for (const auto& [name, values] : settings.flags)
    config.impose(flag_key(name), flag_value(name, values), "--" + name, log);
  check_keys(config, log);
  return config;
}

}  // namespace zerotrain
