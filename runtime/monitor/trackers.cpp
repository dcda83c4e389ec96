#include "runtime/monitor/trackers.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include <thread>

#include "device/timeline.h"

namespace zerotrain {
namespace {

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

void Trackers::start(const std::string& python, const std::string& name,
                     const std::string& request) {
  // With -m, a folder called wandb or mlflow in the working directory could shadow the client.
  constexpr const char* kProgram =
      "import sys; sys.path = [*filter(None, sys.path)]; from zerotrain._tracking import main; "
      "main()";
  try {
    ChildProcess process({python, "-c", kProgram, name}, /*captures_output=*/false);
    ::send(process.input.get(), request.data(), request.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    followers_.push_back({name, std::move(process)});
  } catch (const Error& error) {
    log_.warning(formatted("training goes on without {}: {}", name, error.what()));
  }
}

void Trackers::finish(std::string_view ending) {
  for (const Follower& follower : followers_) {
    ::send(follower.process.input.get(), ending.data(), ending.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    ::shutdown(follower.process.input.get(), SHUT_WR);
  }
  const double deadline = seconds_now() + kSecondsToFinish;
  for (const Follower& follower : followers_) {
    while (::waitpid(follower.process.id, nullptr, WNOHANG) == 0) {
      if (seconds_now() > deadline) {
        log_.warning(formatted("{} has not taken all the metrics yet", follower.name));
        break;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
}

}  // namespace zerotrain
