// zerotrain's own CUDA kernels, run on the host from their source.
#pragma once

#include <string_view>

#include "tests/simulator/clock/thread_trace.h"

namespace simulator {

// Launches the kernel with this demangled name. Returns false if it is not one of zerotrain's own.
bool launch_own_kernel(std::string_view name, const KernelLaunch& launch, Stream* stream);

}  // namespace simulator
