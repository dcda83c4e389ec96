#pragma once

#include "device/aten.h"
#include "kernels/ops.h"
#include "zerotrain/generation.h"

namespace zerotrain {

// Chooses a token for each row of fp32 logits, on their device. A row's draw depends only on its
// key. `marks` says which tokens each row's sequence has, and is needed only for a repetition
// penalty. Returns fp64 [rows, 2]: each token, and its log-probability under the logits themselves.
at::Tensor sample(const Kernels& kernels, const at::Tensor& logits, const SamplingOptions& options,
                  const at::Tensor& keys, const at::Tensor& marks);

}  // namespace zerotrain
