#pragma once

#include "runtime/setup/run_plan.h"

namespace zerotrain {

// The machine that `plan` plans for: one with the GPUs that --gpu names, one of which only
// --gpu-memory is known, or this one. The config must outlive it.
class PlannedMachine {
 public:
  explicit PlannedMachine(const RunConfig& config);

  const DeviceKind& kind() const { return kind_; }
  const FreeMemory& free_memory() const { return free_memory_; }
  // Throws InputError if the hosts have too many.
  int ranks() const;
  // The prices of one rank, if they are known or can be measured. `usual` is what ranked the
  // layouts.
  std::optional<pricing::Hardware> hardware(pricing::Hardware usual, DType dtype) const;

 private:
  pricing::Hardware cpu_rank(DType dtype) const;

  const RunConfig& config_;
  DeviceKind kind_;
  FreeMemory free_memory_;
  std::unique_ptr<Device> device_;  // null for another machine
};

}  // namespace zerotrain
