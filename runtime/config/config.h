// A DeepSpeed config, with our flags under its "zerotrain" section.
#pragma once

#include <limits>
#include <map>
#include <optional>

#include "core/json.h"
#include "zerotrain/observer.h"
#include "zerotrain/settings.h"

namespace zerotrain {

// The values that a number may take.
struct Bounds {
  double least = 0;
  double most = std::numeric_limits<double>::max();
  bool open_below = false;
  bool open_above = false;

  static Bounds at_least(double least) { return {.least = least}; }
  static Bounds positive() { return {.open_below = true}; }
  static Bounds below_one() { return {.most = 1, .open_above = true}; }
};

// Keys are dotted paths. A key is undecided if it is absent, null or "auto". The getters accept
// numbers and booleans written as strings, throw InputError for a bad value, and write back what
// they return, so that the document ends up as the record of the run. A getter with no fallback
// requires its key.
class Config {
 public:
  Config(Json document, std::string origin, std::optional<Path> file = std::nullopt)
      : document_(std::move(document)), origin_(std::move(origin)), file_(std::move(file)) {}

  const Json& document() const { return document_; }
  // Null if absent.
  const Json& value(std::string_view key) const;
  bool is_decided(std::string_view key) const;
  bool is_auto(std::string_view key) const { return value(key) == "auto"; }

  void set(std::string_view key, Json new_value);
  void erase(std::string_view key);
  // Sets the key on behalf of `flag`, which errors will then name. Replacing a different value is
  // noted.
  void impose(const std::string& key, Json new_value, const std::string& flag, Log& log);
  bool is_imposed(const std::string& key) const { return flags_.contains(key); }

  int64_t integer(const std::string& key, std::optional<int64_t> fallback, Bounds bounds = {});
  double number(const std::string& key, std::optional<double> fallback, Bounds bounds = {});
  bool boolean(const std::string& key, bool fallback);
  std::string text(const std::string& key, const std::optional<std::string>& fallback);
  // One string or a list of them.
  std::vector<std::string> texts(const std::string& key);
  // One of `choices`, in any letter case.
  std::string choice(const std::string& key, const std::optional<std::string>& fallback,
                     const std::vector<std::string>& choices);

  std::optional<int64_t> optional_integer(const std::string& key, Bounds bounds = {});
  std::optional<std::string> optional_text(const std::string& key);

  // "ds.json: <key> is <value>; <reason>".
  [[noreturn]] void reject(const std::string& key, std::string_view reason) const;
  const std::string& origin() const { return origin_; }
  const std::optional<Path>& file() const { return file_; }

 private:
  double checked_number(const std::string& key, std::optional<double> fallback, Bounds bounds,
                        bool whole) const;

  Json document_;
  std::string origin_;
  std::optional<Path> file_;
  std::map<std::string, std::string> flags_;  // by the key that each one set
};

// Reads the file, applies the command line, and checks the keys.
Config load_config(const Settings& settings, Log& log);

}  // namespace zerotrain
