#include "runtime/launch/rank_processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "core/error.h"

namespace zerotrain {
namespace {

std::vector<std::string> environment_with(Variables variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos)
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(formatted("{}={}", name, value));
  return entries;
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

RankProcesses::~RankProcesses() {
  signal(SIGKILL);
  for (const auto& [process, rank] : running_) ::waitpid(process, nullptr, 0);
}

void RankProcesses::start(int rank, const Path& program, std::vector<std::string> arguments,
                          Variables variables) {
  std::vector<std::string> entries = environment_with(std::move(variables));
  const std::vector<char*> argv = c_strings(arguments);
  const std::vector<char*> envp = c_strings(entries);
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw Error("cannot start a rank: {}", system_error_text());
  if (child == 0) {
    // The parent has threads, so only system calls are safe here.
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() == parent) ::execve(program.c_str(), argv.data(), envp.data());
    ::_exit(127);
  }
  running_[child] = rank;
}

void RankProcesses::signal(int number) const {
  for (const auto& [process, rank] : running_) ::kill(process, number);
}

std::string RankProcesses::likely_cause(int signal) const {
  if (signal == SIGKILL) {
    return oom_kill_count() > earlier_oom_kills_
               ? "The host ran out of memory, and its OOM killer ran. `zerotrain plan` shows what "
                 "the ranks need"
               : "If nobody killed it, it went over a memory limit, as with the OOM killer";
  }
  if (signal == SIGBUS) {
    return formatted(
        "The likely cause is a small /dev/shm ({} free; raise the container's --shm-size), or a "
        "mapped file that shrank",
        human_bytes(free_shared_memory().value_or(0)));
  }
  if (signal == SIGILL) return "This CPU lacks an instruction that a library was built for";
  if (signal == SIGSEGV || signal == SIGABRT || signal == SIGFPE)
    return "That is a fault in zerotrain or in a library. `zerotrain doctor` checks the machine";
  return "";
}

void RankProcesses::reap(
    const std::function<void(int, const std::string&, const std::string&)>& failed) {
  for (const auto& [process, rank] : std::map(running_)) {
    int status = 0;
    if (::waitpid(process, &status, WNOHANG) == 0) continue;
    running_.erase(process);
    if (WIFSIGNALED(status)) {
      failed(rank,
             formatted("was killed by signal {} ({})", WTERMSIG(status),
                       ::strsignal(WTERMSIG(status))),
             likely_cause(WTERMSIG(status)));
    } else if (status != 0) {
      failed(rank, formatted("exited with status {}", WEXITSTATUS(status)), "");
    }
  }
}

}  // namespace zerotrain
