#pragma once

#include <filesystem>
#include <map>
#include <span>

#include "zerotrain/text.h"

namespace zerotrain {

// A DeepSpeed config and zerotrain's flags, as they would be typed. Settings are a plain value: the
// function that receives them parses and checks them, and throws InputError.
struct Settings {
  // With neither a config file nor its JSON text, a run has stage 3 and "auto" precision.
  std::optional<std::filesystem::path> config_file;
  std::string config_json;

  std::map<std::string, std::vector<std::string>> flags;  // by name, without the dashes
  std::vector<std::string> assignments;                   // key=value

  // Sets a flag, as in flag("max-steps", 100), flag("data", "a.jsonl", "b.jsonl") or
  // flag("recompute").
  template <class... Values>
  Settings& flag(const std::string& name, const Values&... values) {
    flags[name] = {formatted("{}", values)...};
    return *this;
  }

  // Sets a config key, as in set("zero_optimization.stage", 2).
  template <class Value>
  Settings& set(std::string_view key, const Value& value) {
    assignments.push_back(formatted("{}={}", key, value));
    return *this;
  }
};

namespace command {
constexpr unsigned kTrain = 1;
constexpr unsigned kEval = 2;
constexpr unsigned kGenerate = 4;
constexpr unsigned kData = 8;
constexpr unsigned kLaunch = 16;  // a flag that only `launch` reads
constexpr unsigned kChat = 32;
constexpr unsigned kPlan = 64;  // `plan` also takes the flags of `train`
}  // namespace command

struct Flag {
  const char* name;
  const char* value;  // how help shows it: empty for a switch, and ending in "..." for a list
  unsigned commands;
  const char* help;
  const char* type = "";  // of each value: "switch", "integer", "number" or "text"
};

std::span<const Flag> all_flags();

// `Settings::flags` may also hold arguments of transformers' Trainer and of TRL's scripts, and
// `config_file` may be TRL's YAML or JSON file of them. Some names, such as max_steps, are both the
// Trainer's and zerotrain's. They count as the Trainer's if the settings have any other of its
// arguments. `has_trainer_arguments` reads the file, and throws InputError.
bool is_trainer_argument(const std::string& flag);
bool has_trainer_arguments(const Settings& settings);

}  // namespace zerotrain
