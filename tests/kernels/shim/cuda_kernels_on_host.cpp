// The file that nvcc compiles, unchanged, but under names that do not clash with nvcc's output.

#include "kernels/ops.h"

// NOLINTBEGIN(readability-identifier-naming, bugprone-suspicious-include)
#define cuda shimmed_cuda
#define cuda_kernels shimmed_cuda_kernels
#include "kernels/cuda/kernels.cu"
// NOLINTEND(readability-identifier-naming, bugprone-suspicious-include)

zerotrain::Kernels zerotrain::shim::cuda_kernels_on_host() { return shimmed_cuda_kernels(); }
