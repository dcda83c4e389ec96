#include "runtime/config/document.h"

#include <charconv>
#include <cmath>

namespace zerotrain {
namespace {

std::pair<std::string_view, std::string_view> split_last(std::string_view key) {
  const size_t dot = key.rfind('.');
  if (dot == std::string_view::npos) return {"", key};
  return {key.substr(0, dot), key.substr(dot + 1)};
}

}  // namespace

std::string Origin::complaint(std::string_view key, const Json& value,
                              std::string_view reason) const {
  if (!flag.empty()) return formatted("{} is {}; {}", flag, as_typed(value), reason);
  return formatted("{}: {} is {}; {}", file, key, value.is_null() ? "missing" : excerpt(value),
                   reason);
}

std::optional<double> as_number(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return std::nullopt;
  const auto& text = value.get_ref<const std::string&>();
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == '\0' && std::isfinite(number) ? std::optional(number)
                                                                       : std::nullopt;
}

void note_replacement(std::string_view flag, std::string_view key, const Json& old_value,
                      const Json& new_value, Log& log) {
  const bool same = old_value == new_value ||
                    (as_number(new_value) && as_number(new_value) == as_number(old_value));
  if (same || !is_decided(old_value)) return;
  log.note(formatted("{} sets {} to {}, in place of the config's {}", flag, key,
                     as_typed(new_value), as_typed(old_value)));
}

std::string flag_key(std::string_view name) {
  std::string key = formatted("zerotrain.{}", name);
  std::ranges::replace(key, '-', '_');
  return key;
}

Document::Document(const Settings& settings) {
  if (settings.config_file && !settings.config_json.empty())
    throw InputError("the settings have both a config file and its text; give one");
  if (settings.config_file) {
    name_ = settings.config_file->string();
    json_ = read_json_object(*settings.config_file, /*hand_written=*/true);
  } else if (settings.config_json.empty()) {
    json_ = {{"zero_optimization", {{"stage", 3}}}, {"bf16", {{"enabled", "auto"}}}};
    is_built_in_ = true;
  } else {
    json_ = parse_json(settings.config_json, {.name = name_, .hand_written = true});
    if (!json_.is_object())
      throw InputError("{} must be a JSON object, not {}", name_, excerpt(json_));
  }
}

const Json& Document::value(std::string_view key) const {
  static const Json kAbsent;
  if (key.empty()) return json_;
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

Origin Document::origin_of(const std::string& key) const {
  const auto flag = flags_.find(key);
  return {name_, flag == flags_.end() ? "" : flag->second};
}

bool Document::is_imposed(const std::string& key) const {
  return std::ranges::any_of(flags_, [&](const auto& entry) {
    const std::string& imposed = entry.first;
    return ((key + '.').starts_with(imposed + '.') || imposed.starts_with(key + '.')) &&
           !value(imposed).is_null();
  });
}

void Document::set(std::string_view key, Json new_value) {
  if (!value(key).is_null()) {
    const_cast<Json&>(value(key)) = std::move(new_value);
    return;
  }
  const auto [parent, name] = split_last(key);
  if (!is_decided(value(parent))) set(parent, Json::object());
  if (!value(parent).is_object()) reject(std::string(parent), "it must be a section, in braces");
  const_cast<Json&>(value(parent))[name] = std::move(new_value);
}

void Document::erase(std::string_view key) {
  const auto [parent, name] = split_last(key);
  if (value(parent).is_object()) const_cast<Json&>(value(parent)).erase(std::string(name));
}

void Document::impose(const std::string& key, Json new_value, const std::string& flag) {
  set(key, std::move(new_value));
  flags_[key] = flag;
}

}  // namespace zerotrain
