#include <CLI/CLI.hpp>
#include <c10/util/Logging.h>
#include <malloc.h>

#include <csignal>
#include <cstdio>
#include <set>
#include <sstream>

#include "command.h"
#include "events.h"
#include "trainer_flags.h"
#include "zerotrain/process.h"

namespace zerotrain::cli {
namespace {

// Settings that belong to the process, and so not to the library.
void configure_process() {
  use_tensor_arena();
  // Makes malloc keep the small blocks that a step frees, which saves the next step's page faults.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  // LibTorch's warnings about lost connections would bury the one error that explains them.
  if (std::getenv("TORCH_CPP_LOG_LEVEL") == nullptr) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
  // Past a file-size limit, a write should fail with a message, not end the process.
  std::signal(SIGXFSZ, SIG_IGN);
  // Ctrl-C ends the reader of a pipe too, and the run must still save.
  std::signal(SIGPIPE, SIG_IGN);
  end_with_listener();
}

// Other launchers' names for our flags.
constexpr auto kAliases = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"--nproc", "--num-gpus"},
     {"--nproc", "--nproc-per-node"},
     {"--nnodes", "--num-nodes"},
     {"--deepspeed", "--deepspeed-config"}});

void declare(CLI::App& parser, const Option& option, Invocation& invocation) {
  const std::string name = option.name.substr(option.name.find_first_not_of('-'));
  using Values = std::vector<std::string>;
  const auto store = [&invocation, name](const Values& values) {
    invocation.options[name] = values;
  };
  CLI::Option* declared = nullptr;
  if (option.value.empty()) {
    declared = parser.add_flag_callback(option.name, [store] { store({}); }, option.help);
  } else if (option.value.ends_with("...")) {
    declared = parser.add_option_function<Values>(option.name, store, option.help)
                   ->type_name(option.value.substr(0, option.value.size() - 3));
    // Without this, CLI11 would take a value in brackets, such as [INST], for a list.
    if (name != option.name)
      declared->expected(1, 1 << 20)->allow_extra_args(false)->type_name(option.value);
  } else {
    declared =
        parser
            .add_option_function<std::string>(
                option.name, [store](const std::string& value) { store({value}); }, option.help)
            ->type_name(option.value)
            ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }
  declared->required(name == option.name)->group(option.heading);
}

// Replaces aliases and underscores with each flag's own name. Drops the --local_rank that the
// deepspeed launcher adds, since the environment has the same value.
std::vector<std::string> with_canonical_flags(const std::vector<std::string>& argv,
                                              const std::vector<Command>& commands) {
  std::set<std::string> known = {"--deepspeed"};
  for (const Command& command : commands) {
    for (const Option& option : command.options) known.insert(option.name);
  }
  std::vector<std::string> words;
  for (size_t i = 1; i < argv.size(); ++i) {
    const size_t equals = std::min(argv[i].find('='), argv[i].size());
    std::string name = argv[i].substr(0, equals);
    std::ranges::replace(name, '_', '-');
    for (const auto& [own, alias] : kAliases) {
      if (name == alias) name = own;
    }
    if (name == "--local-rank") {
      if (equals == argv[i].size()) ++i;
      continue;
    }
    words.push_back(name.starts_with("--") && known.contains(name) ? name + argv[i].substr(equals)
                                                                   : argv[i]);
  }
  return words;
}

// The words for CLI11. Only `train`, `plan` and `data` take the Trainer's arguments.
std::vector<std::string> words_to_parse(Invocation& invocation,
                                        const std::vector<Command>& commands) {
  std::vector<std::string> words = with_canonical_flags(invocation.argv, commands);
  if (!words.empty() && (words[0] == "train" || words[0] == "plan" || words[0] == "data"))
    invocation.trainer_flags =
        take_trainer_flags(words, *std::ranges::find(commands, words[0], &Command::name));
  constexpr std::string_view kAlias = "--deepspeed";
  for (std::string& word : words) {
    if (word.substr(0, word.find('=')) == kAlias) word.replace(0, kAlias.size(), "--config");
  }
  return words;
}

InputError unexpected_argument(const std::string& argument, const Command& command) {
  std::vector<std::string> names;
  names.reserve(command.options.size());
  for (const Option& option : command.options) names.push_back(option.name);
  const std::optional<std::string> nearest =
      nearest_word(argument.substr(0, argument.find('=')), names);
  return InputError("{} does not take {}; {}", command.name, argument,
                    nearest ? formatted("did you mean {}?", *nearest)
                            : formatted("see zerotrain {} --help", command.name));
}

// Repeating one of these flags is an error, since the user would expect both values to be used.
constexpr auto kInputs =
    std::to_array<std::string_view>({"--prompt", "--system", "--config", "--model", "--adapter",
                                     "--reference", "--teacher", "--chat-template-kwargs"});

// For a single-valued flag outside kInputs the last value wins, so that a user can override a
// script's.
void check_repeats(const Option& option, const std::vector<std::string>& given) {
  const auto other =
      std::ranges::find_if(given, [&](const std::string& value) { return value != given.back(); });
  if (option.value.empty() || option.value.ends_with("...") || other == given.end()) return;
  if (std::ranges::count(kInputs, option.name) > 0) {
    throw InputError("{} is given more than once, and a run takes one. Keep one, or run each",
                     option.name);
  }
  Console(/*verbose=*/!is_launched_rank())
      .note(formatted("{} is given more than once; {} replaces {}", option.name, given.back(),
                      *other));
}

int run(int argc, char** argv) {
  const std::vector<Command> commands = all_commands();
  Invocation invocation{.argv = {argv, argv + argc}};
  CLI::App parser("ZeRO-sharded training of language models", "zerotrain");
  parser.set_version_flag("--version", version);
  parser.require_subcommand(1);
  parser.get_formatter()->column_width(36);
  for (const Command& command : commands) {
    CLI::App* subcommand = parser.add_subcommand(command.name, command.summary)->allow_extras();
    for (const Option& option : command.options) declare(*subcommand, option, invocation);
  }

  try {
    const std::vector<std::string> words = words_to_parse(invocation, commands);
    parser.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw InputError("{}; see zerotrain --help", error.what());
    std::ostringstream help_or_version;
    parser.exit(error, help_or_version);
    const std::string text = help_or_version.str();
    Console().result(text.substr(0, text.size() - 1));
    return 0;
  }
  const CLI::App& chosen = *parser.get_subcommands().front();
  const Command& command = *std::ranges::find(commands, chosen.get_name(), &Command::name);
  if (!chosen.remaining().empty()) throw unexpected_argument(chosen.remaining().front(), command);
  for (const Option& option : command.options)
    check_repeats(option, chosen.get_option(option.name)->results());
  return command.run(invocation);
}

}  // namespace
}  // namespace zerotrain::cli

int main(int argc, char** argv) {
  int status = 0;
  try {
    zerotrain::check_libtorch();
    zerotrain::cli::configure_process();
    status = zerotrain::cli::run(argc, argv);
  } catch (const std::exception& error) {
    status = zerotrain::cli::Console().conclude(zerotrain::outcome_of(error));
  }
  if (status == 0) return 0;
  // CUDA's exit handlers would wait for an abort of NCCL that hangs.
  std::fflush(nullptr);
  std::_Exit(status);
}
