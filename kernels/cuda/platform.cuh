// All that the CUDA kernels take from the toolkit and the GPU. The tests put a host version of this
// one header first on the include path, and so run the same kernels and launches with no GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "device/cuda.h"

namespace zerotrain::cuda {

constexpr int kWarp = 32;
// A kernel whose launch bounds also ask for one block may use more registers, instead of spilling.
constexpr int kThreads = 256;

template <class Op>
void launch(void (*kernel)(Op), unsigned blocks, unsigned threads, const Op& op) {
  if (blocks == 0) return;
  kernel<<<blocks, threads, 0, current_cuda_stream()>>>(op);
  check_cuda(cudaGetLastError(), "launching a fused kernel");
}

}  // namespace zerotrain::cuda
