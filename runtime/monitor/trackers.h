// The clients of wandb and MLflow are in Python. For each tracker, a Python process of the
// installed package follows the run's metrics.jsonl, so a tracker's failure cannot affect training.
#pragma once

#include <set>

#include "core/child_process.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

struct TrackedRun {
  Path output;
  Json config;
  std::optional<int64_t> steps_done;  // set if the run resumes the one in its folder
};

struct TrackerOptions {
  explicit TrackerOptions(const RunConfig& config);

  std::set<std::string> names;
  Json wandb = Json::object();  // arguments of wandb.init
};

// Runs the trackers' processes on rank 0. A tracker that cannot start or fails logs a warning.
class Trackers {
 public:
  Trackers(const TrackerOptions& options, const TrackedRun& run, Log& log);

  // Gives the trackers a minute to send the remaining metrics. Without this call they mark the run
  // as failed.
  void finish(std::string_view ending);

 private:
  struct Follower {
    std::string name;
    ChildProcess process;  // its standard input ends when the run does
  };

  void start(const std::string& python, const std::string& name, const std::string& request);

  Log& log_;
  std::vector<Follower> followers_;
};

}  // namespace zerotrain
