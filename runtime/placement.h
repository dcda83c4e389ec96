// How many ranks run on this host, and on what.
#pragma once

#include "comm/job.h"
#include "core/device.h"
#include "runtime/config.h"

namespace zerotrain {

// From --nproc, --device and the visible GPUs. Opens no GPU.
int local_rank_count(Config& config);

// This rank's one device, chosen from its local rank. Also sets the calling thread's CPU threads,
// and binds a CPU rank to its share of the cores. Collective.
std::unique_ptr<Device> open_device(Config& config, Job& job);

}  // namespace zerotrain
