// Helpers for the few files that call CUDA themselves. This header needs no LibTorch, so that nvcc
// stays quick.
#pragma once

#include <cuda_runtime_api.h>

namespace zerotrain {

// The stream of the work that is being submitted.
cudaStream_t current_cuda_stream();

// Throws unless `status` is success.
void check_cuda(cudaError_t status, const char* what);

}  // namespace zerotrain
