#include "cli/command.h"
#include "cli/console.h"
#include "runtime/flags.h"
#include "runtime/launcher.h"
#include "runtime/placement.h"

namespace zerotrain::cli {
namespace {

int run_rank(const Invocation& invocation, const Membership& membership, const RankBody& body) {
  Console console(/*speaks=*/membership.rank == 0);
  Job job(membership);
  try {
    body(invocation, config_of(invocation, console), job, console);
    return 0;
  } catch (const std::exception& error) {
    const Failure failure = job.fail(error);
    if (failure.rank == job.rank() && !started_by_launcher()) console.error(failure.message);
    return failure.exit_status;
  }
}

int run(const Invocation& invocation, const RankBody& body) {
  if (const std::optional<Membership> membership = Membership::from_environment()) {
    return run_rank(invocation, *membership, body);
  }
  Log unheard;  // rank 0 will say it all again
  Config config = config_of(invocation, unheard);
  const int ranks = local_rank_count(config);
  if (ranks == 1) return run_rank(invocation, {}, body);

  count_stop_signals();
  const std::optional<Failure> failure =
      launch_ranks({own_program(), invocation.argv, ranks, stop_signal_count});
  if (failure) Console().error(failure->message);
  return failure ? failure->exit_status : 0;
}

}  // namespace

int64_t Invocation::count(const std::string& name, int64_t fallback) const {
  if (!has(name)) return fallback;
  const std::string given = text(name);
  if (given.empty() || given.size() > 9 ||
      given.find_first_not_of("0123456789") != std::string::npos)
    throw InputError("--{} is {}; it must be a whole number", name, given);
  return std::stoll(given);
}

Path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

Option option_for(const Flag& flag) {
  return {formatted("--{}", flag.name), flag.value, flag.help};
}

Command with_config_flags(Command command, unsigned flags) {
  std::vector<Option> options = {
      {"--config", "FILE", "A DeepSpeed JSON config"},
      {"--set", "KEY=VALUE...", "Override any config key, such as zero_optimization.stage=3"}};
  for (const Flag& flag : all_flags()) {
    if ((flag.commands & flags) != 0) options.push_back(option_for(flag));
  }
  command.options.insert(command.options.begin(), options.begin(), options.end());
  return command;
}

Config config_of(const Invocation& invocation, Log& log) {
  Arguments arguments;
  if (invocation.has("config")) arguments.config_file = invocation.text("config");
  if (invocation.has("set")) arguments.assignments = invocation.options.at("set");
  for (const Flag& flag : all_flags()) {
    if (invocation.has(flag.name)) arguments.flags[flag.name] = invocation.options.at(flag.name);
  }
  return load_config(arguments, log);
}

Command ranked_command(Command command, unsigned flags, const RankBody& body) {
  command.run = [body](const Invocation& invocation) { return run(invocation, body); };
  return with_config_flags(std::move(command), flags);
}

}  // namespace zerotrain::cli
