// The flags of the commands that run a model. Each one is also a key in the config's "zerotrain"
// section, and is read from there.
#pragma once

#include <string>

#include "runtime/config/config.h"

namespace zerotrain {

constexpr int64_t kDefaultSeed = 42;

// As the config holds it: true, a string or a list. Throws InputError for an unknown flag.
Json flag_value(const std::string& name, const std::vector<std::string>& values);

// Those that only `launch` reads differ from host to host, and are no part of the run.
void erase_launch_flags(Config& config);

// "zerotrain.max_steps" for "max-steps".
std::string flag_key(std::string_view name);

// Throws InputError if the flag was not given.
void require_flag(const Config& config, std::string_view name);

// A size such as 12GiB; nothing if the flag was not given.
std::optional<int64_t> read_size_flag(const Config& config, std::string_view name);

// A time such as 10m, in seconds.
std::optional<double> read_time_flag(const Config& config, std::string_view name);

// Moves a flag's value to the DeepSpeed key that it stands for. Returns whether it was given.
bool move_flag(Config& config, const std::string& name, const std::string& key, Log& log);

}  // namespace zerotrain
