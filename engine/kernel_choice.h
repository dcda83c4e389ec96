#pragma once

#include "engine/engine_core.h"

namespace zerotrain {

// The kernels that are right on this rank's device. Collective. Throws InputError for a forced
// attention that cannot be had.
Kernels choose_kernels(const EngineOptions& options, const Device& device, Job& job, Log& log);

}  // namespace zerotrain
