// One setting: what the table says of it, and its value.
#pragma once

#include <limits>

#include "core/dtype.h"
#include "runtime/config/document.h"

namespace zerotrain {

// Past this a double skips whole numbers. DeepSpeed's "no limit" values, such as 2^63 - 1, land
// here.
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

// What a resumed run may do with a setting.
enum class Resume : uint8_t {
  kFree,
  kUntilFinished,      // after that it would have no effect
  kUntilFinishedHere,  // but other ranks or devices may come for a missing export
  kUntilExported,
  kChangesSamples,  // found by the data's fingerprint
  kNever,           // found by the checkpoint's tensors
};

// Whether OUT/config.json has it.
enum class InRecord : uint8_t {
  kIfDecided,
  kAlways,  // its default too
  kNever,   // it is for one launch, and must not come along when that file is reused
};

// How far the hosts of a job must agree on it.
enum class Hosts : uint8_t {
  kAgree,
  kOwnPath,  // what it leads to is compared once that is read
  kOwn,
};

struct Name {
  const char* key = nullptr;  // DeepSpeed's; without one, the flag's in the "zerotrain" section
  Flag flag{};                // may have only the help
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
  kPrecision,
  kSize,
  kTime,
  kText,   // for which "auto" is a word like any other
  kTexts,  // one, or a list
  kVerbatim,
  kVerbatims,
  kStructure,  // read by its parts
  kSection,    // only to tell whether it is there
};

class SettingTable;

// A bad value is an error when it is read, so a command is not held up by what it has no use for.
class AnySetting {
 public:
  AnySetting(SettingTable* table, Type type, Name name, Rules rules);

  Type type() const { return type_; }
  const std::string& key() const { return key_; }
  const Flag& flag() const { return name_.flag; }
  const Rules& rules() const { return rules_; }
  // "a whole number, at least 1".
  std::string what_it_takes() const;
  bool is_parameter_of(std::string_view type) const;

  bool given() const { return type_ == Type::kText ? !value_.is_null() : is_decided(value_); }
  bool is_auto() const { return value_ == "auto"; }
  bool is_absent() const { return value_.is_null(); }
  // By a flag or --set; and by its own flag.
  bool is_imposed() const { return !origin_.flag.empty(); }
  bool is_by_flag() const;

  // These throw InputError.
  void check() const;
  void require() const;
  [[noreturn]] void reject(std::string_view reason) const;
  void refuse(std::string_view reason) const {
    if (given()) reject(reason);
  }

  // "--micro-batch 2", or "--set zero_optimization.stage=3".
  std::vector<std::string> as_arguments() const;
  void reset() { value_ = nullptr; }

 protected:
  friend class SettingTable;

  // The value or else the default, as its type has it: a size in bytes, a choice as it is listed.
  Json parsed() const;
  // Sizes, times and the like stay as they were written.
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
  // For a number that the record has as a whole one.
  void set_count(double count) { value_ = static_cast<int64_t>(std::min(count, kLargestInteger)); }
  // On behalf of `flag`, which errors will then name. Replacing another value is noted.
  void impose(const Value& value, const std::string& flag, Log& log) {
    impose_value(to_json(value), flag, log);
  }
  // These make the default, or `other`, its value unless it has one.
  Value decide() {
    value_ = normal_form();
    return **this;
  }
  Value decide(const Value& other) {
    if (!given()) set(other);
    return decide();
  }

  std::string name_of_choice(const Value& value) const { return to_json(value); }

  // Copies, with another value.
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

  // Of a structure: the entry at a key or an index.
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

// The base of a struct whose members are settings. It knows where each lies, so it can go through
// them.
class SettingTable {
 public:
  using Switch = Setting<bool, Type::kSwitch>;
  using Integer = Setting<int64_t, Type::kInteger>;
  using Interval = Setting<int64_t, Type::kInterval>;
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

  // In the table's order.
  std::vector<const AnySetting*> all() const;
  // Takes the value of a copy of one of its settings, on behalf of `flag`.
  void impose(const AnySetting& changed, const std::string& flag);

 protected:
  std::vector<AnySetting*> members();
  // A flag that stands for one of DeepSpeed's keys moves there.
  void fill_from(const Document& document, Log& log);
  // The settings' values of now; for a run's record, as `InRecord` says. It has none of the
  // config's other keys, which may hold secrets.
  Document written_out(bool as_record) const;

 private:
  friend class AnySetting;

  std::vector<ptrdiff_t> offsets_;
};

}  // namespace zerotrain
