// The builds of cpu/kernels.cpp. Calling one that the CPU lacks is an illegal instruction.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

namespace portable {
CpuKernels kernels();
}

namespace avx2 {
CpuKernels kernels();
}

namespace avx512 {
CpuKernels kernels();
}

namespace avx512_bf16 {
CpuKernels kernels();
}

}  // namespace zerotrain
