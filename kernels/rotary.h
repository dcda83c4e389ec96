// Rotary position embeddings.
#pragma once

#include "core/aten.h"

namespace zerotrain {

struct Kernels;

// The cosines and sines of each token's angles, times `amplitude`: fp32 [2, tokens, frequencies].
at::Tensor rotary_table(const std::vector<float>& frequencies, double amplitude,
                        const at::Tensor& positions);

// Turns the first `heads` heads of `x` [tokens, all heads, head_size]. It overwrites `x`, and in
// backward the incoming gradient, so nothing else may use either.
at::Tensor rotate_in_place(const Kernels& kernels, const at::Tensor& x, int64_t heads,
                           const at::Tensor& table);

}  // namespace zerotrain
