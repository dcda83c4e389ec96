// How many ranks run on this host, and on what.
#pragma once

#include "device/device.h"
#include "runtime/launch/gpu_choice.h"
#include "runtime/launch/launcher.h"

namespace zerotrain {

// --master-addr and --master-port, as far as they are given; and the time limits.
Address read_master(Config& config);
TimeLimits read_time_limits(const Config& config);

struct Placement {
  Launch launch;  // without its program and arguments
  GpuChoice gpus;
  bool needs_launcher = false;  // otherwise its one rank can be this process
  bool dry_run = false;
};

// From the launch flags and the cards; it shows which rank gets which. Opens no GPU.
Placement place_ranks(Config& config, Observer& observer);

// Throws InputError for a flag that only our own launcher could honour.
void check_flags_under(const Membership& member, Config& config);

// This rank's one device, chosen from its local rank. Also sets the calling thread's CPU threads,
// and binds a CPU rank to its share of the cores. Collective.
std::unique_ptr<Device> open_device(Config& config, Job& job);

}  // namespace zerotrain
