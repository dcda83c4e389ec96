// Takes the place of kernels/cuda/platform.cuh: the part of CUDA that our kernels use, on the host.
#pragma once

#include "tests/kernels/shim/intrinsics.h"
#include "tests/kernels/shim/scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are CUDA's names
#define __shared__ static  // blocks run one after another

using zerotrain::shim::blockIdx;
using zerotrain::shim::gridDim;
using zerotrain::shim::threadIdx;

inline void __syncthreads() { zerotrain::shim::block_barrier(); }

inline float __shfl_xor_sync(unsigned /*all_lanes*/, float value, int distance) {
  return zerotrain::shim::exchange_in_warp(value, distance);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace zerotrain::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;

template <class Op>
void launch(void (*kernel)(Op), unsigned blocks, unsigned threads, const Op& op,
            int /*shared_bytes*/ = 0) {
  shim::run_grid(blocks, threads, [&] { kernel(op); });
}

}  // namespace zerotrain::cuda

#include "tests/kernels/shim/tensor_cores.h"
