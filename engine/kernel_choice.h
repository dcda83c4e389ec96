#pragma once

#include "engine/engine_core.h"

namespace zerotrain {

// Chooses the kernels that give correct results on this rank's device. Collective. Throws
// InputError if --attention forces a kernel that cannot be used.
Kernels choose_kernels(const EngineOptions& options, const Device& device, Job& job, Log& log);

}  // namespace zerotrain
