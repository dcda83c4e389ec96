#pragma once

#include "comm/job/job.h"
#include "runtime/launch/rank_processes.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct Launch {
  Path program;
  std::vector<std::string> arguments;  // from argv[0] on
  int ranks = 1;                       // on this host
  Variables variables;
  int hosts = 1;
  int host = 0;
  Address master{"127.0.0.1", 0};
  std::string job_name;  // from the cluster's scheduler, if it gives one
  TimeLimits limits;
  int max_restarts = 0;
};

// Runs the program once for each of this host's ranks, with torchrun's environment. Host 0 serves
// the ranks' store. If a rank fails, all are stopped and the first cause is returned. A first
// request to stop is passed on as SIGTERM, and a second kills the ranks. No rank outlives the
// calling thread.
std::optional<Failure> launch_ranks(const Launch& launch, Observer& observer);

// A rank calls `mark_output_as_own` once the run has claimed its output folder. After a later
// restart, `restarts_in_own_output` is true, and the run resumes from that folder.
void mark_output_as_own(Job& job);
bool restarts_in_own_output();

}  // namespace zerotrain
