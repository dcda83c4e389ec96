// Decides when a run saves a checkpoint that nobody asked for, so that a killed run loses little
// work.
#pragma once

#include "comm/job/job.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

class AutomaticSaves {
 public:
  AutomaticSaves(const RunConfig& config, Job& job);

  // Restarts the count. Call it at the start of training, and after any save.
  void count_from(int64_t step);
  // Collective; call it after each step.
  bool is_due(int64_t step);

 private:
  Job& job_;
  std::optional<int64_t> steps_;
  std::optional<double> seconds_;
  int64_t first_step_ = 0;
  double first_time_ = 0;
  int64_t next_clock_step_ = 0;  // the step at which the ranks next ask for rank 0's time
};

}  // namespace zerotrain
