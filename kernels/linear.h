// Projections, whose backward adds the gradients of their weights straight to the gradient buffers.
#pragma once

#include <functional>

#include "device/aten.h"
#include "kernels/fp8/rows.h"
#include "kernels/kinds.h"

namespace zerotrain {

// The input [tokens, in] of a projection. Backward needs it for the weight's gradient, and calls
// `rebuild`, if there is one, instead of keeping it.
struct ProjectionInput {
  // The function that backward calls to get the values. It is null if the weight has no gradient.
  std::function<at::Tensor()> kept_for(const at::Tensor& weight_gradient_buffer) const;

  at::Tensor values;
  std::function<at::Tensor()> rebuild;
  Fp8Rows fp8;  // the same values, if the kernel that made them has quantised them too
};

// Where a projection's output goes.
struct Onto {
  // The output is added to this in place, so nothing else may use it. It may be undefined.
  at::Tensor sum;
  bool unread = false;  // only backward is wanted, so forward computes nothing
};

// Projects `x` to [tokens, out]. At most one of `bias` and `onto.sum` may be given.
at::Tensor project(const ProjectionInput& x, const at::Tensor& weight, const at::Tensor& bias = {},
                   WeightLayout layout = WeightLayout::kOutIn, const Onto& onto = {});

}  // namespace zerotrain
