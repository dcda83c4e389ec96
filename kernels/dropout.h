// Dropout with no state and no stored mask. What is dropped follows from keys, so it is the same on
// every parallel layout, in backward, and when a block runs again.
#pragma once

#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

struct Dropout {
  double rate = 0;
  uint64_t key = 0;     // identifies the step and the place in the model
  at::Tensor row_keys;  // a key for each token
  int64_t first = 0;    // the global index of this rank's first column or head
  // One key for the whole batch, because a GPU's fused attention takes one seed and no row keys.
  uint64_t batch_key = 0;

  explicit operator bool() const { return rate > 0; }
  // The mask points into `row_keys`.
  DropoutMask mask() const;
};

// Applies dropout to a matrix. Returns `x` itself if the rate is 0.
at::Tensor drop(const Kernels& kernels, const at::Tensor& x, const Dropout& dropout);

}  // namespace zerotrain
