#pragma once

#include "device/buffer.h"
#include "kernels/ops.h"

namespace zerotrain {

// All tiles add their gradients to the same gradient buffers, and in 16 bits each tile would round
// the sum again. So between tiles the running sum moves to a second tensor, and the gradient buffer
// keeps only the rounding error. Use it in work on the compute stream that has declared the
// buffers.
class TileAccumulator {
 public:
  TileAccumulator(const Kernels& kernels, const Buffers& gradient_buffers, size_t tiles);

  void between_tiles() const;
  void finish() const;

 private:
  struct Sum {
    at::Tensor gradient;
    at::Tensor aside;
  };

  const Kernels& kernels_;
  std::vector<Sum> sums_;
};

}  // namespace zerotrain
