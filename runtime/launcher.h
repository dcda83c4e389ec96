#pragma once

#include <functional>

#include "comm/job.h"
#include "core/file.h"

namespace zerotrain {

struct Launch {
  Path program;
  std::vector<std::string> arguments;  // from argv[0] on
  int ranks = 1;
  // How often the user has asked to stop. The first time is passed on as SIGTERM; the second kills.
  std::function<int()> stop_requests = [] { return 0; };
};

// Runs the program once for each rank, with torchrun's environment, and serves their store on a
// free loopback port. If one fails, all are stopped and the first cause is returned. No rank
// outlives the calling thread.
std::optional<Failure> launch_ranks(const Launch& launch);

// Whether this process is such a rank. Then the launcher shows its errors.
bool started_by_launcher();

}  // namespace zerotrain
