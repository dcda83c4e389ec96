// Starts a job on the hosts of a hostfile, over ssh.
#pragma once

#include "comm/job/failure.h"
#include "runtime/config/run_config.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// Runs the program once on each host, in the current folder and with `arguments` from argv[0] on.
// There a HostLink makes it the launcher of that host's ranks. No rank starts until all hosts are
// ready. Failures and requests to stop are treated as in `launch_ranks`.
std::optional<Failure> launch_hosts(const RunConfig& config, const Path& program,
                                    const std::vector<std::string>& arguments, Observer& observer);

}  // namespace zerotrain
