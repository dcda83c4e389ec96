#include "command.h"

#include <array>
#include <charconv>
#include <sstream>

namespace zerotrain::cli {
namespace {

// The headings of --help, each with the first flag that goes under it.
constexpr auto kHeadings = std::to_array<std::pair<std::string_view, const char*>>(
    {{"model", "Model"},
     {"data", "Data"},
     {"objective", "Objective"},
     {"reward", "GRPO"},
     {"teacher", "Distillation"},
     {"eval-data", "Validation"},
     {"output", "Output and checkpoints"},
     {"prompt", "Generation"},
     {"dtype", "Computation"},
     {"lora-rank", "LoRA and freezing"},
     {"quantize-base", "Memory"},
     {"nproc", "Parallelism and GPUs"},
     {"nnodes", "Multiple hosts and failures"},
     {"report-to", "Logging and profiling"},
     {"share-gpus", "Debugging"}});

}  // namespace

std::vector<std::string> Invocation::words(const std::string& name) const {
  std::vector<std::string> all;
  for (const std::string& list : options.at(name)) {
    std::istringstream items(list);
    for (std::string word; std::getline(items, word, ',');) all.push_back(word);
  }
  return all;
}

std::vector<int64_t> Invocation::numbers(const std::string& name, int64_t least, int64_t most,
                                         std::vector<int64_t> fallback) const {
  if (!has(name)) return fallback;
  std::vector<int64_t> all;
  for (const std::string& word : words(name)) {
    int64_t& number = all.emplace_back(-1);
    if (*std::from_chars(word.data(), word.data() + word.size(), number).ptr != '\0' ||
        number < least || number > most)
      throw InputError("--{} is {}; it must be a whole number from {} to {}", name, word, least,
                       most);
  }
  if (all.empty()) throw InputError("--{} needs a number", name);
  return all;
}

int64_t Invocation::number(const std::string& name, int64_t least, int64_t fallback) const {
  const std::vector<int64_t> given = numbers(name, least, 1 << 20, {fallback});
  if (given.size() > 1) throw InputError("--{} takes one number", name);
  return given[0];
}

Settings Invocation::settings() const {
  Settings all{.flags = trainer_flags};
  if (has("config")) all.config_file = text("config");
  if (has("set")) all.assignments = options.at("set");
  for (const Flag& flag : all_flags()) {
    if (has(flag.name)) all.flags[flag.name] = options.at(flag.name);
  }
  return all;
}

std::vector<Command> all_commands() {
  return {train_command(), plan_command(),   eval_command(),        generate_command(),
          chat_command(),  data_command(),   consolidate_command(), inspect_command(),
          bench_command(), doctor_command(), keys_command()};
}

Option option_for(const Flag& flag) {
  return {.name = formatted("--{}", flag.name),
          .value = flag.value,
          .help = flag.help,
          .type = flag.type};
}

Command with_config_flags(Command command, unsigned flags) {
  std::vector<Option> options = {
      {"--config", "FILE",
       "A DeepSpeed JSON config, or TRL's YAML or JSON file of the Trainer's arguments"},
      {"--set", "KEY=VALUE...", "Override any config key, such as zero_optimization.stage=3"}};
  options.insert(options.end(), command.options.begin(), command.options.end());
  const char* heading = "";
  for (const Flag& flag : all_flags()) {
    for (const auto& [first, title] : kHeadings) {
      if (first == flag.name) heading = title;
    }
    if ((flag.commands & flags) != 0) options.emplace_back(option_for(flag)).heading = heading;
  }
  command.options = std::move(options);
  return command;
}

Command ranked_command(Command command, unsigned flags, const RankBody& body) {
  command.run = [body](const Invocation& invocation) {
    LaunchConsole launcher;
    launcher.stream_text();  // the standard output of the hosts of --hostfile
    const Outcome outcome = launch(
        invocation.settings(), invocation.argv,
        [&](World& world) {
          Console console(/*verbose=*/world.rank() == 0);
          body(invocation, world, console);
        },
        launcher);
    return launcher.conclude(outcome);
  };
  return with_config_flags(std::move(command), flags);
}

}  // namespace zerotrain::cli
