// Which cards of a shared machine a job takes.
#pragma once

#include "device/gpus.h"
#include "runtime/config/run_config.h"

namespace zerotrain {

struct GpuRequest {
  // From the flags, and from AUTO_FREE_GPUS and FREE_GPU_MEM_MB.
  explicit GpuRequest(const RunConfig& config);

  bool narrows() const { return only_free || !include.empty(); }

  std::vector<int> include;
  bool only_free = false;
  int64_t free_below_bytes = 0;
  double wait_seconds = 0;
};

struct GpuChoice {
  std::vector<Gpu> gpus;
  // While these are open, no other zerotrain on the host takes the cards for free.
  std::vector<Descriptor> claims;
};

// `wanted` cards, or else as many as there are, in multiples of `unit`. Where the request narrows
// nothing, there may be fewer or none. Throws InputError for a card that is not visible, Error with
// every card's use if too few are free, and Interrupted on a request to stop.
GpuChoice choose_gpus(const GpuRequest& request, std::optional<int> wanted, int unit,
                      Observer& observer);

}  // namespace zerotrain
