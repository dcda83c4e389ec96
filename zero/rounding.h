// The stochastic rounding of kernels/weight_rounding.h, for slices of the model's tensors.
#pragma once

#include "core/slice.h"
#include "kernels/ops.h"

namespace zerotrain {

// The result's stride is 0 if the slice's elements are consecutive in their tensor.
RoundingNoise rounding_noise_of(const Slice& slice, uint32_t key = 0);

// Copies a slice between host arrays. A copy into a coarser type uses the optimizer's stochastic
// rounding.
void convert_weights(const Slice& slice, const void* source, DType source_dtype, void* target,
                     DType target_dtype);

}  // namespace zerotrain
