// How many ranks run on this host, and on what.
#pragma once

#include "device/device.h"
#include "runtime/launch/gpu_choice.h"
#include "runtime/launch/launcher.h"

namespace zerotrain {

// --master-addr and --master-port, as far as they are given; and the time limits.
Address master_of(const RunConfig& config);
TimeLimits time_limits_of(const RunConfig& config);

struct RankChoice {
  Launch launch;  // without its program and arguments
  GpuChoice gpus;
  bool needs_launcher = false;  // otherwise its one rank can be this process
};

// Whether a process that another launcher has started is to start its host's ranks, as the one task
// that srun has put on a node does.
bool stands_for_its_host(const Membership& member, const RunConfig& config);

// From the launch flags and the cards; it shows which rank gets which. Opens no GPU. `member` is
// such a process, if another launcher has started this one.
RankChoice choose_ranks(const RunConfig& config, const std::optional<Membership>& member,
                        Observer& observer);

// Throws InputError for a flag that only our own launcher could honour.
void check_flags_under(const Membership& member, const RunConfig& config);

struct RankResources {
  std::vector<int> host_cores;  // before this rank was bound to its share of them
  int64_t threads = 1;
  std::unique_ptr<Device> device;
};

// This rank's one device, chosen from its local rank. Also sets the calling thread's CPU threads,
// and binds a CPU rank to its share of the cores. Collective.
RankResources take_rank_resources(const RunConfig& config, Job& job);

}  // namespace zerotrain
