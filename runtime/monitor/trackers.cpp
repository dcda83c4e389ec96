#include "runtime/monitor/trackers.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "device/timeline.h"

namespace zerotrain {
namespace {

// The Python interpreter's path, which the pip-installed command and the Python module set.
constexpr const char* kPythonVariable = "ZEROTRAIN_PYTHON";
constexpr double kSecondsToFinish = 60;

}  // namespace

TrackerOptions::TrackerOptions(const RunConfig& config) {
  if (*config.wandb) names.emplace("wandb");
  for (const std::string& name : split(lowercase(join(*config.report_to, ",")), ',')) {
    if (name == "wandb" || name == "mlflow") {
      names.insert(name);
    } else if (name == "none") {
      names.clear();
    } else if (!name.empty()) {
      config.report_to.reject(
          "it must be wandb, mlflow, both, or none. The config has sections for TensorBoard and "
          "CSV files");
    }
  }
  for (const auto& [argument, setting] : {std::pair("project", &config.wandb_project),
                                          {"group", &config.wandb_group},
                                          {"entity", &config.wandb_team}}) {
    if (!setting->value_or("").empty()) wandb[argument] = **setting;
  }
}

Trackers::Trackers(const TrackerOptions& options, const TrackedRun& run, Log& log) : log_(log) {
  const Json request = {{"output", absolute(run.output).string()},
                        {"config", run.config},
                        {"steps_done", run.steps_done ? Json(*run.steps_done) : Json()},
                        {"wandb", options.wandb}};
  for (const std::string& name : options.names) {
    if (const std::optional<std::string> python = environment(kPythonVariable)) {
      start(*python, name, request.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
    } else {
      log.warning(
          formatted("training goes on without {0}, whose client is in Python. Install zerotrain "
                    "with pip, as zerotrain[{0}], and use that command",
                    name));
    }
  }
}

// The tracker's process gets its own session, so that it survives the Ctrl-C that makes the run
// save.
void Trackers::start(const std::string& python, const std::string& name,
                     const std::string& request) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return log_.warning(formatted("training goes on without {}: {}", name, system_error_text()));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  // With -m, a folder called wandb or mlflow in the working directory could shadow the client.
  std::array<const char*, 5> words = {python.c_str(), "-c",
                                      "import sys; sys.path = [*filter(None, sys.path)]; from "
                                      "zerotrain._tracking import main; main()",
                                      name.c_str(), nullptr};
  pid_t process = 0;
  errno = ::posix_spawn(&process, python.c_str(), &actions, &attributes,
                        const_cast<char**>(words.data()), environ);
  if (errno == 0) {
    followers_.push_back({name, process, ends[0]});
    ::send(ends[0], request.data(), request.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  } else {
    log_.warning(formatted("training goes on without {}: cannot start {}: {}", name, python,
                           system_error_text()));
    ::close(ends[0]);
  }
  ::close(ends[1]);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
}

Trackers::~Trackers() {
  for (const Follower& follower : followers_) ::close(follower.socket);
}

void Trackers::finish(std::string_view ending) {
  for (const Follower& follower : followers_) {
    ::send(follower.socket, ending.data(), ending.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    ::shutdown(follower.socket, SHUT_WR);
  }
  const double deadline = seconds_now() + kSecondsToFinish;
  for (const Follower& follower : followers_) {
    while (::waitpid(follower.process, nullptr, WNOHANG) == 0) {
      if (seconds_now() > deadline) {
        log_.warning(formatted("{} has not taken all the metrics yet", follower.name));
        break;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
}

}  // namespace zerotrain
