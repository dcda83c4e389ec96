// The subcommands, as data. Only main.cpp includes CLI11, which is slow to compile.
#pragma once

#include <functional>

#include "runtime/commands.h"
#include "runtime/flags.h"

namespace zerotrain::cli {

class Console;

struct Option {
  std::string name;   // "--flag", or a bare name for a required positional argument
  std::string value;  // how help shows it: empty for a switch, and ending in "..." for a list
  std::string help;
};

struct Invocation {
  std::vector<std::string> argv;
  // By name, without the dashes: true, a string, or a list of strings.
  std::map<std::string, Json> options;

  bool has(const std::string& name) const { return options.contains(name); }
  std::string text(const std::string& name) const { return options.at(name); }
  int64_t count(const std::string& name, int64_t fallback) const;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Option> options;
  std::function<int(const Invocation&)> run;  // returns the exit status, or throws
};

Command train_command();
Command eval_command();
Command generate_command();
Command consolidate_command();
Command inspect_command();
Command plan_command();
Command bench_command();
Command data_command();
Command keys_command();

Option option_for(const Flag& flag);
// Adds --config, --set and the flags marked `flags`, which `config_of` then reads.
Command with_config_flags(Command command, unsigned flags);
Config config_of(const Invocation& invocation, Log& log);

Path own_program();

// What one rank of a command does.
using RankBody = std::function<void(const Invocation&, Config, Job&, Console&)>;

// A command that takes a config and the flags marked `flags`, and runs `body` on every rank: in
// this process if a launcher started it or one rank is enough, and otherwise in new ones.
Command ranked_command(Command command, unsigned flags, const RankBody& body);

}  // namespace zerotrain::cli
