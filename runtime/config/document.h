// A config as it was written, with the command line applied on top. Only this folder uses it.
#pragma once

#include <map>
#include <optional>

#include "core/json.h"
#include "zerotrain/observer.h"
#include "zerotrain/settings.h"

namespace zerotrain {

// Where a value came from, for messages.
struct Origin {
  std::string file;
  std::string flag;  // or the environment variable; empty if the file has it

  // "ds.json: <key> is <value>; <reason>", or "<flag> is <value>; <reason>".
  std::string complaint(std::string_view key, const Json& value, std::string_view reason) const;
};

// A value is undecided if it is absent, null or "auto".
inline bool is_decided(const Json& value) { return !value.is_null() && value != "auto"; }

// The value as a number, which may be written as a string.
std::optional<double> as_number(const Json& value);

// Logs a note if a flag replaces a different value that was decided.
void note_replacement(std::string_view flag, std::string_view key, const Json& old_value,
                      const Json& new_value, Log& log);

// A flag's config key, such as "zerotrain.max_steps" for "max-steps".
std::string flag_key(std::string_view name);

// A config's JSON, in which keys are dotted paths.
class Document {
 public:
  Document() = default;
  // Reads the file or the text, but not yet the flags.
  explicit Document(const Settings& settings);

  const Json& root() const { return json_; }
  // The value at `key`, or null if it is absent.
  const Json& value(std::string_view key) const;
  Origin origin_of(const std::string& key) const;
  // Whether a flag gave a value to this key, to a section that holds it, or to a key within it.
  bool is_imposed(const std::string& key) const;
  // Whether the key's value comes from the config that stands in where the user gives none.
  bool is_built_in(const std::string& key) const { return is_built_in_ && !is_imposed(key); }

  void set(std::string_view key, Json new_value);
  void erase(std::string_view key);
  // Sets the key on behalf of `flag`, which errors will then name.
  void impose(const std::string& key, Json new_value, const std::string& flag);

  [[noreturn]] void reject(const std::string& key, std::string_view reason) const {
    throw InputError("{}", origin_of(key).complaint(key, value(key), reason));
  }

 private:
  Json json_ = Json::object();
  std::string name_ = "the config";
  bool is_built_in_ = false;
  std::map<std::string, std::string> flags_;  // by the key that each one set
};

}  // namespace zerotrain
