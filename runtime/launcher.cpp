#include "runtime/launcher.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <map>

namespace zerotrain {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr const char* kLauncherVariable = "ZEROTRAIN_LAUNCHED";
// After a failure, ranks get this long to tidy up and leave by themselves.
constexpr auto kGracePeriod = 3s;

std::vector<std::string> environment_of_rank(int rank, int ranks, const Address& store) {
  std::map<std::string, std::string> variables = {{"RANK", std::to_string(rank)},
                                                  {"LOCAL_RANK", std::to_string(rank)},
                                                  {"WORLD_SIZE", std::to_string(ranks)},
                                                  {"LOCAL_WORLD_SIZE", std::to_string(ranks)},
                                                  {"MASTER_ADDR", store.host},
                                                  {"MASTER_PORT", std::to_string(store.port)},
                                                  {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                                                  {"TORCHELASTIC_RESTART_COUNT", "0"},
                                                  {kLauncherVariable, "1"}};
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

pid_t spawn(const Path& program, std::vector<std::string> arguments,
            std::vector<std::string> variables) {
  const std::vector<char*> argv = c_strings(arguments);
  const std::vector<char*> envp = c_strings(variables);
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw Error("cannot start a rank: {}", system_error_text());
  if (child > 0) return child;
  // The parent has threads, so only system calls are safe here.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() == parent) ::execve(program.c_str(), argv.data(), envp.data());
  ::_exit(127);
}

Failure describe_end(int rank, int status, bool stopping) {
  if (!WIFSIGNALED(status))
    return {.message = formatted("rank {} exited with status {}", rank, WEXITSTATUS(status))};
  const int signal = WTERMSIG(status);
  if (stopping) return {.message = "stopped on request"};
  return {.message = formatted(
              "rank {} was killed by signal {} ({}){}", rank, signal, ::strsignal(signal),
              signal == SIGKILL ? ". If nobody killed it, the host ran out of memory" : "")};
}

class Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  ~Ranks() {
    signal(SIGKILL);
    for (const auto& [process, rank] : running_) ::waitpid(process, nullptr, 0);
  }

  void add(int rank, pid_t process) { running_[process] = rank; }
  bool any_running() const { return !running_.empty(); }

  void signal(int number) const {
    for (const auto& [process, rank] : running_) ::kill(process, number);
  }

  // Calls ended(rank, wait status) for each that has ended since the last call.
  void reap(const std::function<void(int, int)>& ended) {
    std::erase_if(running_, [&](const auto& entry) {
      int status = 0;
      const bool done = ::waitpid(entry.first, &status, WNOHANG) != 0;
      if (done) ended(entry.second, status);
      return done;
    });
  }

 private:
  std::map<pid_t, int> running_;
};

}  // namespace

std::optional<Failure> launch_ranks(const Launch& launch) {
  const Store store = Store::serve({"127.0.0.1", 0}, "0");
  Ranks ranks;
  for (int rank = 0; rank < launch.ranks; ++rank) {
    ranks.add(rank, spawn(launch.program, launch.arguments,
                          environment_of_rank(rank, launch.ranks, store.address())));
  }

  std::optional<Failure> failure;
  auto deadline = Clock::time_point::max();
  bool stopping = false;
  while (ranks.any_running() && Clock::now() < deadline) {
    std::this_thread::sleep_for(10ms);
    if (launch.stop_requests() > 1) return Failure{.message = "stopped on request, without saving"};
    if (launch.stop_requests() == 1 && !std::exchange(stopping, true)) ranks.signal(SIGTERM);
    ranks.reap([&](int rank, int status) {
      // A rank that could report its own error has done so, and that report stands.
      if (status != 0) Failure::post(store, describe_end(rank, status, launch.stop_requests() > 0));
    });
    if (failure) continue;
    failure = Failure::posted(store);
    if (failure) deadline = Clock::now() + kGracePeriod;
  }
  return failure;
}

bool started_by_launcher() { return environment(kLauncherVariable).has_value(); }

}  // namespace zerotrain
