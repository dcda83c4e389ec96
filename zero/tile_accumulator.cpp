#include "zero/tile_accumulator.h"

#include "kernels/array.h"

namespace zerotrain {

TileAccumulator::TileAccumulator(const Kernels& kernels, const Buffers& gradient_buffers,
                                 size_t tiles)
    : kernels_(kernels) {
  if (tiles <= 2) return;  // the sum of two tiles is rounded only once anyway
  for (const Buffer& gradient : gradient_buffers) {
    if (size_of(gradient.dtype()) == 2)
      sums_.push_back({gradient.tensor(), gradient.tensor().new_zeros({gradient.size()})});
  }
}

void TileAccumulator::between_tiles() const {
  for (const auto& [gradient, aside] : sums_) {
    kernels_.accumulate({.count = gradient.numel(),
                         .sum = array_of(aside),
                         .term = array_of(gradient),
                         .compensated = true});
  }
}

void TileAccumulator::finish() const {
  for (const auto& [gradient, aside] : sums_) gradient.add_(aside);
}

}  // namespace zerotrain
