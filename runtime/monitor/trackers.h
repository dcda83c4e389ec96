// wandb and MLflow have their clients in Python. So a process of the installed package follows the
// run's metrics.jsonl for each, and nothing that befalls it reaches training.
#pragma once

#include <sys/types.h>

#include <set>

#include "runtime/config/run_config.h"

namespace zerotrain {

struct TrackedRun {
  Path output;
  Json config;
  std::optional<int64_t> steps_done;  // if it goes on with the run that its folder holds
};

struct TrackerOptions {
  explicit TrackerOptions(const RunConfig& config);

  std::set<std::string> names;
  Json wandb = Json::object();  // arguments of wandb.init
};

// Only rank 0 makes one. A tracker that cannot start or fails draws a warning.
class Trackers {
 public:
  Trackers(const TrackerOptions& options, const TrackedRun& run, Log& log);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  ~Trackers();

  // Gives them a minute to send the rest. Without this call they take the run for failed.
  void finish(std::string_view ending);

 private:
  struct Follower {
    std::string name;
    pid_t process;
    int socket;  // its standard input, which ends when the run does
  };

  void start(const std::string& python, const std::string& name, const std::string& request);

  Log& log_;
  std::vector<Follower> followers_;
};

}  // namespace zerotrain
