#pragma once

#include "device/buffer.h"
#include "kernels/ops.h"

namespace zerotrain {

// Tiles add their gradients to the same sinks, and in 16 bits each would round the sum again. So
// the sum so far moves aside between them, and a sink keeps only what that left out. It is for work
// on the compute stream that has declared the sinks.
class TileAccumulator {
 public:
  TileAccumulator(const Kernels& kernels, const Buffers& sinks, size_t tiles);

  void between_tiles() const;
  void finish() const;

 private:
  struct Sum {
    at::Tensor sink;
    at::Tensor aside;
  };

  const Kernels& kernels_;
  std::vector<Sum> sums_;
};

}  // namespace zerotrain
