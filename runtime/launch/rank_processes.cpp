#include "runtime/launch/rank_processes.h"

#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "core/error.h"

namespace zerotrain {

RankProcesses::~RankProcesses() {
  signal(SIGKILL);
  for (const auto& [process, rank] : running_) ::waitpid(process, nullptr, 0);
}

void RankProcesses::start(int rank, const Path& program, std::vector<std::string> arguments,
                          Variables variables) {
  running_[spawn(program, std::move(arguments), std::move(variables))] = rank;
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
