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
  std::string job_name;  // a scheduler's, if it has given one
  TimeLimits limits;
  int max_restarts = 0;
};

// Runs the program once for each of this host's ranks, with torchrun's environment. Host 0 serves
// their store. If one fails, all are stopped and the first cause is returned. A first request to
// stop is passed on as SIGTERM, and a second kills. No rank outlives the calling thread.
std::optional<Failure> launch_ranks(const Launch& launch, Observer& observer);

// For the ranks. From when a run has made its output folder its own, a restart goes on from there.
void mark_output_as_own(Job& job);
bool restarts_in_own_output();

}  // namespace zerotrain
