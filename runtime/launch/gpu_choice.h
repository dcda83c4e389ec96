// Chooses which GPUs of a shared machine a job uses.
#pragma once

#include "device/gpus.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

struct GpuRequest {
  // Reads the flags, AUTO_FREE_GPUS and FREE_GPU_MEM_MB.
  explicit GpuRequest(const RunConfig& config);

  bool narrows() const { return only_free || !listed.empty(); }

  std::vector<int> listed;  // by --include, or by --exclude
  bool excludes = false;
  bool only_free = false;
  int64_t free_below_bytes = 0;
  double wait_seconds = 0;
};

struct GpuChoice {
  std::vector<Gpu> gpus;
  // While these descriptors are open, no other zerotrain job on the host counts the GPUs as free.
  std::vector<Descriptor> claims;
};

// Chooses `wanted` GPUs, or else as many as there are, in multiples of `unit`. If the request does
// not restrict the GPUs, the result may have fewer or none. Throws InputError for a GPU that is not
// visible, Error with every GPU's usage if too few are free, and Interrupted on a request to stop.
GpuChoice choose_gpus(const GpuRequest& request, std::optional<int> wanted, int unit,
                      Observer& observer);

}  // namespace zerotrain
