// Projections, whose backward adds the gradients of their weights straight to the sinks.
#pragma once

#include <functional>

#include "device/aten.h"
#include "kernels/kinds.h"

namespace zerotrain {

// The input [tokens, features] of a projection. Backward needs it for the weight's gradient, and
// calls `rebuild`, if there is one, instead of keeping it.
struct Features {
  // What backward calls for them; null if the weight has no gradient.
  std::function<at::Tensor()> kept_for(const at::Tensor& weight_sink) const;

  at::Tensor values;
  std::function<at::Tensor()> rebuild;
};

// What a product is added to in place, so nothing else may use it.
struct Onto {
  at::Tensor sum;
  bool unread = false;  // only backward is wanted, so forward computes nothing
};

// To [tokens, out]. It takes `bias` or `onto`, or neither.
at::Tensor project(const Features& x, const at::Tensor& weight, const at::Tensor& bias = {},
                   WeightLayout layout = WeightLayout::kOutIn, const Onto& onto = {});

}  // namespace zerotrain
