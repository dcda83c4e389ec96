// Chooses how many ranks run on this host, and on which devices.
#pragma once

#include "device/device.h"
#include "runtime/launch/gpu_choice.h"
#include "runtime/launch/launcher.h"

namespace zerotrain {

// The address that --master-addr and --master-port give; a part that is missing is empty or 0.
Address master_of(const RunConfig& config);
// The same for several hosts, where MASTER_ADDR, MASTER_PORT and the default port fill the gaps.
Address master_of_hosts(const RunConfig& config);
TimeLimits time_limits_of(const RunConfig& config);

struct RankChoice {
  Launch launch;  // without its program and arguments
  GpuChoice gpus;
  bool needs_launcher = false;  // otherwise this process can be the only rank
};

// Whether this process, which another launcher started, must itself start its host's ranks. That is
// so when srun puts one task on each node.
bool stands_for_its_host(const Membership& member, const RunConfig& config);

// Chooses the ranks from the launch flags and the GPUs, and logs which rank gets which GPU. It
// opens no GPU. `member` is set if another launcher started this process to start its host's ranks.
RankChoice choose_ranks(const RunConfig& config, const std::optional<Membership>& member,
                        Observer& observer);

// Under another launcher, throws InputError for a flag that only zerotrain's launcher can honour.
void check_flags_under(const Membership& member, const RunConfig& config);

struct RankResources {
  std::vector<int> host_cores;  // before this rank was bound to its share of them
  int64_t threads = 1;
  std::unique_ptr<Device> device;
};

// Opens this rank's device, which its local rank selects. Also sets the calling thread's CPU
// threads, and binds a CPU rank to its share of the cores. Collective.
RankResources take_rank_resources(const RunConfig& config, Job& job);

}  // namespace zerotrain
