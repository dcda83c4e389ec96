// One setting: its declaration in the table, and its value.
#pragma once

#include <cmath>
#include <limits>

#include "core/dtype.h"
#include "runtime/config/document.h"

namespace zerotrain {

// Above this limit a double cannot hold every integer. DeepSpeed's "no limit" values, such as 2^63
// - 1, are clamped to it.
constexpr double kLargestInteger = 0x1p53;

struct Bounds {
  double least = 0;
  double most = std::numeric_limits<double>::max();
  bool open_below = false;
  bool open_above = false;
};

constexpr Bounds kFromOne{.least = 1};
constexpr Bounds kPositive{.open_below = true};
constexpr Bounds kBelowOne{.most = 1, .open_above = true};

// When a resumed run may change a setting.
enum class Resume : uint8_t {
  kFree,
  kUntilFinished,      // after the last step, a change would have no effect
  kUntilFinishedHere,  // also after it, to export on other ranks or devices
  kUntilExported,
  kChangesSamples,  // the data's fingerprint detects a change
  kNever,           // the checkpoint's tensors reveal a change
};

// When OUT/config.json includes a setting.
enum class InRecord : uint8_t {
  kIfDecided,
  kAlways,  // even at its default
  kNever,   // applies to one launch, and must not return when that file is reused
};

// Whether the hosts of a job must agree on a setting.
enum class Hosts : uint8_t {
  kAgree,
  kOwnPath,  // the path may differ; its contents are compared once they are read
  kOwn,
};

struct Name {
  const char* key = nullptr;  // DeepSpeed's key; if null, the flag's key in "zerotrain"
  Flag flag{};                // has only `help` for a setting without a flag
};

struct Rules {
  Json fallback;
  Bounds bounds;
  std::vector<std::string> choices;  // in the order of their enum
  std::vector<std::string> types;    // of the optimizers or schedulers that have this parameter
  Resume resume = Resume::kFree;
  InRecord record = InRecord::kIfDecided;
  Hosts hosts = Hosts::kAgree;
};

enum class Type : uint8_t {
  kSwitch,
  kInteger,
  kInterval,  // an integer, or "inf"
  kNumber,
  kChoice,  // in any letter case
  kPeriod,  // a number of steps, a fraction of the run, or "epoch"; see `decide_period`
  kPrecision,
  kSize,
  kTime,
  kText,   // a string, in which "auto" has no special meaning
  kTexts,  // a string, or a list of strings
  kVerbatim,
  kVerbatims,
  kStructure,  // a list or an object, read through `part`
  kSection,    // tells only whether the section is present
};

class SettingTable;

// A setting of any type. A bad value is an error only when it is read, so a command does not fail
// on a setting that it does not use.
class AnySetting {
 public:
  AnySetting(SettingTable* table, Type type, Name name, Rules rules);

  Type type() const { return type_; }
  const std::string& key() const { return key_; }
  const Flag& flag() const { return name_.flag; }
  const Rules& rules() const { return rules_; }
  // Describes the valid values, as in "a whole number, at least 1".
  std::string what_it_takes() const;
  bool is_parameter_of(std::string_view type) const;

  bool given() const { return type_ == Type::kText ? !value_.is_null() : is_decided(value_); }
  bool is_auto() const { return value_ == "auto"; }
  bool is_absent() const { return value_.is_null(); }
  // `is_imposed`: any flag or --set gave the value. `is_by_flag`: the setting's own flag gave it.
  bool is_imposed() const { return !origin_.flag.empty(); }
  bool is_by_flag() const;

  // `check`, `require`, `reject` and `refuse` throw InputError.
  void check() const;
  void require() const;
  [[noreturn]] void reject(std::string_view reason) const;
  void refuse(std::string_view reason) const {
    if (given()) reject(reason);
  }

  // The setting as a command line, such as "--micro-batch 2" or "--set zero_optimization.stage=3".
  std::vector<std::string> as_arguments() const;
  void reset() { value_ = nullptr; }

 protected:
  friend class SettingTable;

  // The value or else the default, converted: a size to bytes, a choice to its listed spelling.
  Json parsed() const;
  // The value to record. Sizes, times and the like stay as they were written.
  Json normal_form() const;
  void impose_value(Json value, const std::string& flag, Log& log);

  Type type_;
  Name name_;
  std::string key_;
  Rules rules_;
  Json value_;
  Origin origin_;
};

template <class Value, Type kType>
class Setting : public AnySetting {
 public:
  Setting(SettingTable* table, Name name, Rules rules = {})
      : AnySetting(table, kType, name, std::move(rules)) {}

  // The value, or else the table's default.
  Value operator*() const { return from_json(parsed()); }
  std::optional<Value> if_given() const { return given() ? std::optional(**this) : std::nullopt; }
  Value value_or(const Value& other) const { return given() ? **this : other; }

  void set(const Value& value) { value_ = to_json(value); }
  // Sets a number that the run's record writes as an integer.
  void set_count(double count) { value_ = static_cast<int64_t>(std::min(count, kLargestInteger)); }
  // Sets the value on behalf of `flag`, which errors will then name. Replacing a value logs a note.
  void impose(const Value& value, const std::string& flag, Log& log) {
    impose_value(to_json(value), flag, log);
  }
  // `decide` stores the default, or `other`, if no value is given, and returns the value.
  Value decide() {
    value_ = normal_form();
    return **this;
  }
  Value decide(const Value& other) {
    if (!given()) set(other);
    return decide();
  }

  // Turns a period into a number of steps. Until then, one that is not given in steps reads as 0.
  void decide_period(int64_t epoch_steps, int64_t total_steps) {
    if (!given()) return;
    const double fraction = as_number(value_).value_or(0) * static_cast<double>(total_steps);
    const int64_t steps =
        as_number(value_) ? static_cast<int64_t>(std::ceil(fraction)) : epoch_steps;
    set(**this > 0 ? **this : std::max<int64_t>(steps, 1));
  }

  std::string name_of_choice(const Value& value) const { return to_json(value); }

  // `with` and `or_from_environment` return a copy that has another value.
  Setting with(const Value& value) const {
    Setting copy = *this;
    copy.set(value);
    return copy;
  }
  Setting or_from_environment(const char* variable) const {
    Setting copy = *this;
    if (const auto value = environment(variable); value && !given()) {
      copy.value_ = *value;
      copy.origin_.flag = variable;
    }
    return copy;
  }

  // For a structure: the entry at a key or an index, as a setting of its own.
  template <class Part>
  Part part(const std::string& name, Rules rules = {}) const {
    Part entry(nullptr, {""}, std::move(rules));
    entry.key_ = key_ + '.' + name;
    entry.origin_.file = origin_.file;
    if (const Json::json_pointer place("/" + name); value_.contains(place))
      entry.value_ = value_[place];
    return entry;
  }

 private:
  template <class, Type>
  friend class Setting;

  Value from_json(const Json& json) const {
    if constexpr (kType == Type::kChoice && std::is_enum_v<Value>) {
      return static_cast<Value>(std::ranges::find(rules_.choices, json.get<std::string>()) -
                                rules_.choices.begin());
    } else {
      return json.get<Value>();
    }
  }

  Json to_json(const Value& value) const {
    if constexpr (kType == Type::kPrecision) {
      return name_of(value);
    } else if constexpr (std::is_enum_v<Value>) {
      return rules_.choices.at(static_cast<size_t>(value));
    } else {
      return value;
    }
  }
};

template <class... Settings>
void refuse_all(std::string_view reason, const Settings&... settings) {
  (settings.refuse(reason), ...);
}

// The base of a struct whose members are settings. It records each member's offset, so that it can
// iterate over them.
class SettingTable {
 public:
  using Switch = Setting<bool, Type::kSwitch>;
  using Integer = Setting<int64_t, Type::kInteger>;
  using Interval = Setting<int64_t, Type::kInterval>;
  using Period = Setting<int64_t, Type::kPeriod>;
  using Number = Setting<double, Type::kNumber>;
  template <class Value = std::string>
  using Choice = Setting<Value, Type::kChoice>;
  using Precision = Setting<DType, Type::kPrecision>;
  using Size = Setting<int64_t, Type::kSize>;
  using Time = Setting<double, Type::kTime>;
  using Text = Setting<std::string, Type::kText>;
  using Texts = Setting<std::vector<std::string>, Type::kTexts>;
  using Verbatim = Setting<std::string, Type::kVerbatim>;
  using Verbatims = Setting<std::vector<std::string>, Type::kVerbatims>;
  using Structure = Setting<Json, Type::kStructure>;
  using Section = Setting<bool, Type::kSection>;  // true if it holds anything

  // All settings, in the order of their declarations.
  std::vector<const AnySetting*> all() const;
  // Takes over the value of `changed`, a copy of one of the settings, on behalf of `flag`.
  void impose(const AnySetting& changed, const std::string& flag);

 protected:
  std::vector<AnySetting*> members();
  // Reads every setting from the document. A flag that stands for a DeepSpeed key overrides that
  // key.
  void fill_from(const Document& document, Log& log);
  // The settings' current values; with `as_record`, those that `InRecord` selects. The config's
  // other keys are left out, since they may hold secrets.
  Document written_out(bool as_record) const;

 private:
  friend class AnySetting;

  std::vector<ptrdiff_t> offsets_;
};

}  // namespace zerotrain
