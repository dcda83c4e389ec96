// Runs a CUDA grid on one host thread. Each CUDA thread is a fiber that runs until it must wait, in
// an order that keeps changing, so a missing barrier gives a wrong result.
#pragma once

#include <functional>

#include "kernels/ops.h"

namespace zerotrain::shim {

struct Index {
  unsigned x = 0;
};

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names
inline Index threadIdx;
inline Index blockIdx;
inline Index gridDim;
// NOLINTEND(readability-identifier-naming)

// Throws if some threads wait at a barrier that others never reach.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

void block_barrier();
// The value of the lane whose number is this one's xor `distance`.
float exchange_in_warp(float value, int distance);

// The CUDA kernels, launched through `run_grid`.
Kernels cuda_kernels_on_host();

}  // namespace zerotrain::shim
