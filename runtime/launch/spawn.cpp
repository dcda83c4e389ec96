#include "runtime/launch/spawn.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "core/error.h"

namespace zerotrain {
namespace {

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Variables all_variables() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos)
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

pid_t spawn(const Path& program, std::vector<std::string> arguments, Variables variables,
            std::span<const Descriptor> streams) {
  variables.merge(all_variables());
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(formatted("{}={}", name, value));
  const std::vector<char*> argv = c_strings(arguments);
  const std::vector<char*> envp = c_strings(entries);
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw Error("cannot start {}: {}", program.string(), system_error_text());
  if (child > 0) return child;
  // The parent has threads, so only system calls are safe here.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (!streams.empty()) ::setsid();
  for (int number = 0; number < std::ssize(streams); ++number)
    ::dup2(streams[number].get(), number);
  if (::getppid() == parent) ::execvpe(program.c_str(), argv.data(), envp.data());
  ::_exit(kCannotRun);
}

}  // namespace zerotrain
