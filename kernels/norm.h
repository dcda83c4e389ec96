#pragma once

#include "core/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

enum class NormKind : uint8_t { kRms, kLayer };

// Normalises each row of `x` [rows, width]. `bias` may be undefined.
at::Tensor normalize(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     NormKind kind, double epsilon);

}  // namespace zerotrain
