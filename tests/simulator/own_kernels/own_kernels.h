// zerotrain's own CUDA kernels, run on the host from their source.
#pragma once

#include <string_view>

#include "tests/simulator/gpu/work.h"

namespace simulator {

// False if the kernel of this demangled name is not one of them.
bool launch_own_kernel(std::string_view name, unsigned blocks, void** arguments, Stream* stream);

}  // namespace simulator
