// The flags of the commands that run a model. Each one is also a key in the config's "zerotrain"
// section, and is read from there.
#pragma once

#include <span>
#include <string>

#include "runtime/config.h"

namespace zerotrain {

namespace command {
constexpr unsigned kTrain = 1;
constexpr unsigned kEval = 2;
constexpr unsigned kGenerate = 4;
constexpr unsigned kData = 8;
}  // namespace command

constexpr int64_t kDefaultSeed = 42;

struct Flag {
  const char* name;
  const char* value;  // how help shows it: empty for a switch, and ending in "..." for a list
  unsigned commands;
  const char* help;
};

std::span<const Flag> all_flags();

// "zerotrain.max_steps" for "max-steps".
std::string flag_key(std::string_view name);

// Throws InputError if the flag was not given.
void require_flag(const Config& config, std::string_view name);

// A size such as 12GiB; nothing if the flag was not given.
std::optional<int64_t> read_size_flag(const Config& config, std::string_view name);

// Moves a flag's value to the DeepSpeed key that it stands for. Returns whether it was given.
bool move_flag(Config& config, const std::string& name, const std::string& key, Log& log);

}  // namespace zerotrain
