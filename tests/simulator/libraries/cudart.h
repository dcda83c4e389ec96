// What the parts of the stand-in for the CUDA runtime share.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/simulator/gpu/work.h"

namespace simulator {

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t fail(cudaError_t error);

// A GPU's properties, as NVIDIA's tables of compute capabilities give them.
cudaDeviceProp properties_of(int gpu);

// Whether a launch keeps to the GPU's limits.
bool is_valid_launch(dim3 grid, dim3 block, size_t shared_bytes);

}  // namespace simulator
