// The subcommands, as data. Only main.cpp includes CLI11, which is slow to compile.
#pragma once

#include <nlohmann/json.hpp>

#include <functional>

#include "console.h"
#include "zerotrain/commands.h"

namespace zerotrain::cli {

using Json = nlohmann::json;

struct Option {
  std::string name;   // "--flag", or a bare name for a required positional argument
  std::string value;  // how help shows it: empty for a switch, and ending in "..." for a list
  std::string help;
  std::string heading = "Options";
  std::string type = value.empty() ? "switch" : "text";  // as in Flag::type
};

struct Invocation {
  std::vector<std::string> argv;
  std::map<std::string, std::vector<std::string>> options;  // by name, without the dashes
  std::map<std::string, std::vector<std::string>> trainer_flags;

  bool has(const std::string& name) const { return options.contains(name); }
  const std::string& text(const std::string& name) const { return options.at(name).back(); }
  // An option's values, which may be separated by spaces or by commas.
  std::vector<std::string> words(const std::string& name) const;
  std::vector<int64_t> numbers(const std::string& name, int64_t least, int64_t most,
                               std::vector<int64_t> fallback) const;
  int64_t number(const std::string& name, int64_t least, int64_t fallback) const;

  // The settings that --config, --set and the library's flags give.
  Settings settings() const;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Option> options;
  std::function<int(const Invocation&)> run;  // returns the exit status, or throws
};

Command train_command();
Command plan_command();
Command eval_command();
Command generate_command();
Command chat_command();
Command data_command();
Command consolidate_command();
Command inspect_command();
Command bench_command();
Command doctor_command();
Command keys_command();
std::vector<Command> all_commands();

Option option_for(const Flag& flag);
// Adds --config, --set and every flag whose `commands` has one of the bits in `flags`.
Command with_config_flags(Command command, unsigned flags);

// What one rank of a command does.
using RankBody = std::function<void(const Invocation&, World&, Console&)>;

// A command with the options of `with_config_flags`, which runs `body` on every rank.
Command ranked_command(Command command, unsigned flags, const RankBody& body);

// How many of a result's answers were cut off, as the end of a line.
std::string describe_cut_off(const Json& result);

}  // namespace zerotrain::cli
