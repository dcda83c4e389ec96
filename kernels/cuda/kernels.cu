// The one translation unit that nvcc compiles.
#include "kernels/cuda/loss.cuh"
#include "kernels/cuda/optimizer.cuh"

namespace zerotrain {

Kernels cuda_kernels() {
  Kernels kernels;
  kernels.adam_update = cuda::adam_update;
  kernels.sum_squares = cuda::sum_squares;
  kernels.log_sum_exp = cuda::log_sum_exp;
  kernels.softmax_gradient = cuda::softmax_gradient;
  return kernels;
}

}  // namespace zerotrain
