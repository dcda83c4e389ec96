// Describes a launch of one of our kernels by what nvcc and ptxas made of it when it was built.
#pragma once

#include "tests/simulator/clock/prices.h"
#include "tests/simulator/clock/thread_trace.h"

namespace simulator {

// `arrays` is all that the kernel reads and writes, and `bytes` how much of that it moves.
pricing::CompiledKernel describe_launch(const KernelLaunch& launch, std::span<const Region> arrays,
                                        int64_t bytes, const pricing::Hardware& gpu);

}  // namespace simulator
