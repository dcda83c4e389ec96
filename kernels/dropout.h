// Dropout with no state and no stored mask. What is dropped follows from keys, so it is the same on
// every layout, in backward, and when a block runs again.
#pragma once

#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

struct Dropout {
  double rate = 0;
  uint64_t key = 0;     // of the step, and of the place in the model
  at::Tensor row_keys;  // of the tokens
  int64_t first = 0;    // of this rank's columns or heads, among all
  // Stands for all the rows. A GPU's fused attention takes one seed, and no keys.
  uint64_t batch_key = 0;

  explicit operator bool() const { return rate > 0; }
  // It points into `row_keys`.
  DropoutMask mask() const;
};

// Of a matrix. It is `x` itself if the rate is 0.
at::Tensor drop(const Kernels& kernels, const at::Tensor& x, const Dropout& dropout);

}  // namespace zerotrain
