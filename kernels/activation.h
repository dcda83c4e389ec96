#pragma once

#include "device/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

struct Kernels;

// Applies an activation f to a matrix. The result is f(x) or, if `gated`, f(left half) * right
// half.
at::Tensor activate(const Kernels& kernels, const at::Tensor& x, Activation function, bool gated);

}  // namespace zerotrain
