// DeepSpeed's learning-rate schedulers.
#pragma once

#include <functional>

#include "runtime/config/config.h"
#include "zero/optimizer.h"

namespace zerotrain {

// Sets the learning rate, and perhaps the betas, for the update that follows `updates` earlier
// ones. It has no state, so a resumed run needs only the count.
using Schedule = std::function<void(int64_t updates, OptimizerOptions& optimizer)>;

// Reads the "scheduler" section; without one the rate is constant. Call it after the optimizer's
// section has been read. `total_steps` is what "auto" means.
Schedule read_schedule(Config& config, std::optional<int64_t> total_steps, Log& log);

std::vector<std::string> schedule_names();

// The keys under scheduler.params that this type reads; those of all types, for an unknown one.
std::vector<std::string> schedule_parameter_names(const Json& type);

}  // namespace zerotrain
