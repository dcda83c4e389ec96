#include <CLI/CLI.hpp>
#include <c10/util/Logging.h>
#include <malloc.h>

#include <csignal>

#include "cli/command.h"
#include "cli/console.h"
#include "core/tensor_arena.h"

namespace zerotrain::cli {
namespace {

constexpr int kBadInput = 2;

// Settings that belong to the process, and so not to the library.
void configure_process() {
  use_tensor_arena();
  // Keeps the small blocks that a step frees, which saves the next one's page faults.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  // LibTorch's warnings about lost connections would bury the one error that explains them.
  if (!environment("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
  // Past a file-size limit, a write should fail with a message, not end the process.
  std::signal(SIGXFSZ, SIG_IGN);
}

void declare(CLI::App& parser, const Option& option, Invocation& invocation) {
  const std::string name = option.name.substr(option.name.find_first_not_of('-'));
  const auto store = [&invocation, name](const auto& value) { invocation.options[name] = value; };
  if (option.value.empty()) {
    parser.add_flag_callback(option.name, [store] { store(true); }, option.help);
  } else if (option.value.ends_with("...")) {
    parser.add_option_function<std::vector<std::string>>(option.name, store, option.help)
        ->type_name(option.value.substr(0, option.value.size() - 3))
        ->required(name == option.name);
  } else {
    parser.add_option_function<std::string>(option.name, store, option.help)
        ->type_name(option.value)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
        ->required(name == option.name);
  }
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

int run(int argc, char** argv) {
  const std::vector<Command> commands = {
      train_command(),   plan_command(),  eval_command(), generate_command(), consolidate_command(),
      inspect_command(), bench_command(), data_command(), keys_command()};
  Invocation invocation{.argv = {argv, argv + argc}};
  CLI::App parser("ZeRO-sharded training of language models", "zerotrain");
  parser.set_version_flag("--version", "zerotrain " ZEROTRAIN_VERSION);
  parser.require_subcommand(1);
  parser.get_formatter()->column_width(36);
  for (const Command& command : commands) {
    CLI::App* subcommand = parser.add_subcommand(command.name, command.summary)->allow_extras();
    for (const Option& option : command.options) declare(*subcommand, option, invocation);
  }

  try {
    parser.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return parser.exit(error);  // --help or --version
    Console().error(formatted("{}; see zerotrain --help", error.what()));
    return kBadInput;
  }
  const CLI::App& chosen = *parser.get_subcommands().front();
  const Command& command = *std::ranges::find(commands, chosen.get_name(), &Command::name);
  if (!chosen.remaining().empty()) throw unexpected_argument(chosen.remaining().front(), command);
  return command.run(invocation);
}

}  // namespace
}  // namespace zerotrain::cli

int main(int argc, char** argv) {
  try {
    zerotrain::cli::configure_process();
    return zerotrain::cli::run(argc, argv);
  } catch (const std::exception& error) {
    const auto failure = zerotrain::Failure::from(error);
    zerotrain::cli::Console().error(failure.message);
    return failure.exit_status;
  }
}
