// Stands in for kernels/cuda/grouped_matmul.cu. The blocks find their tiles by the kernel's own
// source, and plain loops take the place of CUTLASS.
#pragma once

#include "tests/simulator/clock/thread_trace.h"

namespace simulator {

void launch_grouped_matmul(Work work, const KernelLaunch& launch);

}  // namespace simulator
