// Stands in for cuda/kernels.cu in a build without CUDA.
#include "kernels/ops.h"

namespace zerotrain {

Kernels cuda_kernels() { return reference_kernels(); }

}  // namespace zerotrain
