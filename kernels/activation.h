#pragma once

#include "device/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Kernels;

// f(x) of a matrix; or, if `gated`, f(left half) * right half.
at::Tensor activate(const Kernels& kernels, const at::Tensor& x, Activation function, bool gated);

}  // namespace zerotrain
