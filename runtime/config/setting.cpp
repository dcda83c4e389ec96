#include "runtime/config/setting.h"

#include <cmath>

#include "core/regex.h"

namespace zerotrain {
namespace {

bool is_within(double number, Bounds bounds) {
  return (bounds.open_below ? number > bounds.least : number >= bounds.least) &&
         (bounds.open_above ? number < bounds.most : number <= bounds.most);
}

std::string describe_bounds(Bounds bounds) {
  std::string text = formatted("{} {}", bounds.open_below ? "above" : "at least", bounds.least);
  if (bounds.most < Bounds().most)
    text += formatted(" and {} {}", bounds.open_above ? "below" : "at most", bounds.most);
  return text;
}

std::string verbatim(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

// Each parse function returns null for a value that is not of its type.

Json parse_switch(const Json& value) {
  const std::string word = lowercase(as_typed(value));
  if (word == "true" || word == "1") return true;
  return value.is_null() || word == "false" || word == "0" ? Json(false) : Json();
}

Json parse_number(const Json& value, Bounds bounds, bool integer) {
  const std::optional<double> number = as_number(value);
  if (!number || !is_within(*number, bounds)) return nullptr;
  if (!integer) return *number;
  if (*number != std::floor(*number)) return nullptr;
  return static_cast<int64_t>(std::min(*number, kLargestInteger));
}

Json parse_period(const Json& value) {
  const bool is_fraction =
      !parse_number(value, {.most = 1, .open_below = true, .open_above = true}, false).is_null();
  return is_fraction || lowercase(as_typed(value)) == "epoch" ? Json(0)
                                                              : parse_number(value, kFromOne, true);
}

Json parse_choice(const Json& value, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, lowercase(as_typed(value)), lowercase);
  return found == choices.end() ? Json() : Json(*found);
}

Json parse_precision(const Json& value) {
  const std::optional<DType> dtype = parse_dtype(as_typed(value));
  return dtype ? Json(*dtype) : Json();
}

// Iterating a null gives nothing, and a string gives itself.
Json parse_texts(const Json& value, bool any_type) {
  Json texts = Json::array();
  for (const Json& item : value) {
    if (!item.is_string() && !any_type) return nullptr;
    texts.push_back(verbatim(item));
  }
  return texts;
}

// Memory is sold by the GB and comes in GiB: a "24 GB" GPU has 24 GiB.
int64_t parse_memory(const std::string& text, const std::string& flag) {
  const int64_t as_written = parse_bytes(text, flag);
  const std::string without_b = text.substr(0, text.find_last_not_of(' '));
  return is_ascii_match(lowercase(text), ".*[gt]b *") ? parse_bytes(without_b, flag) : as_written;
}

Json parse_value(const Json& value, const AnySetting& setting) {
  const Rules& rules = setting.rules();
  const auto flag = [&] { return formatted("--{}", setting.flag().name); };
  switch (setting.type()) {
    case Type::kSwitch:
      return parse_switch(value);
    case Type::kInteger:
      return parse_number(value, rules.bounds, true);
    case Type::kInterval:
      return value == "inf" ? Json(INT64_MAX) : parse_number(value, rules.bounds, true);
    case Type::kNumber:
      return parse_number(value, rules.bounds, false);
    case Type::kChoice:
      return parse_choice(value, rules.choices);
    case Type::kPeriod:
      return parse_period(value);
    case Type::kPrecision:
      return parse_precision(value);
    case Type::kSize:
      return parse_memory(as_typed(value), flag());
    case Type::kTime:
      return parse_seconds(as_typed(value), flag());
    case Type::kText:
      return value.is_string() ? value : Json();
    case Type::kTexts:
      return parse_texts(value, false);
    case Type::kVerbatim:
      return verbatim(value);
    case Type::kVerbatims:
      return parse_texts(value, true);
    case Type::kStructure:
      return value;
    case Type::kSection:
      return !value.empty();
  }
  return nullptr;
}

}  // namespace

AnySetting::AnySetting(SettingTable* table, Type type, Name name, Rules rules)
    : type_(type),
      name_(name),
      key_(name.key != nullptr ? name.key : flag_key(name.flag.name)),
      rules_(std::move(rules)) {
  if (type == Type::kChoice && rules_.choices.empty()) rules_.choices = split(name.flag.value, '|');
  if (table != nullptr)
    table->offsets_.push_back(reinterpret_cast<char*>(this) - reinterpret_cast<char*>(table));
}

std::string AnySetting::what_it_takes() const {
  switch (type_) {
    case Type::kSwitch:
      return "true or false";
    case Type::kInteger:
    case Type::kInterval:
      return "a whole number, " + describe_bounds(rules_.bounds);
    case Type::kNumber:
      return "a number, " + describe_bounds(rules_.bounds);
    case Type::kChoice:
      return alternatives(rules_.choices);
    case Type::kPeriod:
      return "a whole number, at least 1; a fraction below 1; or epoch";
    case Type::kPrecision:
      return "bf16, fp16 or fp32";
    case Type::kSize:
      return "a size";
    case Type::kTime:
      return "a time";
    case Type::kText:
    case Type::kVerbatim:
      return "a string";
    case Type::kTexts:
    case Type::kVerbatims:
      return "a string or a list of strings";
    case Type::kStructure:
      return "a list";
    case Type::kSection:
      return "a section";
  }
  return "";
}

bool AnySetting::is_parameter_of(std::string_view type) const {
  return rules_.types.empty() || std::ranges::count(rules_.types, lowercase(type), lowercase) > 0;
}

bool AnySetting::is_by_flag() const {
  return name_.flag.name != nullptr && origin_.flag == formatted("--{}", name_.flag.name);
}

Json AnySetting::parsed() const {
  Json result = parse_value(given() ? value_ : rules_.fallback, *this);
  if (!result.is_null()) return result;
  const bool listed = type_ == Type::kChoice || type_ == Type::kPrecision;
  reject((listed ? "use " : "it must be ") + what_it_takes());
}

Json AnySetting::normal_form() const {
  const Json result = parsed();
  if (type_ <= Type::kChoice && value_ != "inf") return result;
  return given() ? value_ : rules_.fallback;
}

void AnySetting::reject(std::string_view reason) const {
  if (origin_.flag.starts_with("--") && !origin_.flag.starts_with("--set ") && !is_by_flag())
    throw InputError("{} sets {} to {}; {}", origin_.flag, key_, as_typed(value_), reason);
  throw InputError("{}", origin_.complaint(key_, value_, reason));
}

void AnySetting::check() const {
  if (given()) parsed();
}

void AnySetting::require() const {
  if (!given() || value_.empty() || value_ == Json(""))
    throw InputError("--{} is required", name_.flag.name);
}

std::vector<std::string> AnySetting::as_arguments() const {
  if (name_.flag.name == nullptr) return {"--set", formatted("{}={}", key_, verbatim(value_))};
  std::vector<std::string> words = {formatted("--{}", name_.flag.name)};
  for (const Json& item : value_) words.push_back(verbatim(item));
  return words;
}

void AnySetting::impose_value(Json value, const std::string& flag, Log& log) {
  note_replacement(flag, key_, value_, value, log);
  value_ = std::move(value);
  origin_.flag = flag;
}

std::vector<AnySetting*> SettingTable::members() {
  std::vector<AnySetting*> settings;
  settings.reserve(offsets_.size());
  for (const ptrdiff_t offset : offsets_)
    settings.push_back(reinterpret_cast<AnySetting*>(reinterpret_cast<char*>(this) + offset));
  return settings;
}

std::vector<const AnySetting*> SettingTable::all() const {
  const std::vector<AnySetting*> settings = const_cast<SettingTable*>(this)->members();
  return {settings.begin(), settings.end()};
}

void SettingTable::impose(const AnySetting& changed, const std::string& flag) {
  Log silent_log;
  for (AnySetting* setting : members()) {
    if (setting->key_ == changed.key_) setting->impose_value(changed.value_, flag, silent_log);
  }
}

void SettingTable::fill_from(const Document& document, Log& log) {
  Log silent_log;
  for (AnySetting* setting : members()) {
    setting->value_ = document.value(setting->key_);
    setting->origin_ = document.origin_of(setting->key_);
    const auto& [key, flag] = setting->name_;
    if (key == nullptr || flag.name == nullptr) continue;
    if (const Json& value = document.value(flag_key(flag.name)); is_decided(value))
      setting->impose_value(value, formatted("--{}", flag.name),
                            document.is_built_in(key) ? silent_log : log);
  }
}

Document SettingTable::written_out(bool as_record) const {
  Document document;
  for (const AnySetting* setting : all()) {
    if (setting->type_ == Type::kSection) continue;
    Json value = setting->value_;
    if (const InRecord record = setting->rules_.record; as_record) {
      // A number of DeepSpeed's that the run had no use for stays as it was written.
      const bool is_ours = setting->name_.key == nullptr;
      const bool tidy = setting->given() && (is_ours || setting->type_ != Type::kNumber) &&
                        setting->type_ <= Type::kChoice && !parse_value(value, *setting).is_null();
      if (record == InRecord::kAlways || tidy) value = setting->normal_form();
      if (record == InRecord::kNever) value = nullptr;
    }
    if (!value.is_null()) document.set(setting->key_, std::move(value));
  }
  return document;
}

}  // namespace zerotrain
