// Choosing an implementation of the fused operations.
#pragma once

#include <vector>

#include "device/device.h"
#include "kernels/ops.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The variants that this CPU can run, fastest first.
std::vector<CpuKernels> supported_cpu_kernels();

// The fastest variant that LibTorch's ATEN_CPU_CAPABILITY allows.
CpuKernels best_cpu_kernels();

// The fused kernels for a device. A GPU's kernels are checked against their reference
// implementations first.
Kernels kernels_for(const Device& device, KernelFamilies families, Log& log);

}  // namespace zerotrain
