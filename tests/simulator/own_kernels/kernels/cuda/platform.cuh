// Takes the place of kernels/cuda/platform.cuh. A block has one thread, which never has to wait.
#pragma once

#include "tests/kernels/shim/intrinsics.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are CUDA's names
#define __shared__

struct GridIndex {
  unsigned x = 0;
};

constexpr GridIndex threadIdx;
inline thread_local GridIndex blockIdx;
inline thread_local GridIndex gridDim;

inline void __syncthreads() {}
inline float __shfl_xor_sync(unsigned /*all_lanes*/, float value, int /*distance*/) {
  return value;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace zerotrain::cuda {

constexpr int kWarp = 1;
constexpr int kThreads = 1;

template <class Op>
void launch(void (*kernel)(Op), unsigned blocks, unsigned /*threads*/, const Op& op,
            int /*shared_bytes*/ = 0) {
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) kernel(op);
}

}  // namespace zerotrain::cuda

#include "tests/kernels/shim/tensor_cores.h"
