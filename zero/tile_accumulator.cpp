#include "zero/tile_accumulator.h"

#include "kernels/array.h"

namespace zerotrain {

TileAccumulator::TileAccumulator(const Kernels& kernels, const Buffers& sinks, size_t tiles)
    : kernels_(kernels) {
  if (tiles <= 2) return;  // their sum is rounded once in any case
  for (const Buffer& sink : sinks) {
    if (size_of(sink.dtype()) == 2)
      sums_.push_back({sink.tensor(), sink.tensor().new_zeros({sink.size()})});
  }
}

void TileAccumulator::between_tiles() const {
  for (const auto& [sink, aside] : sums_) {
    kernels_.accumulate(
        {.count = sink.numel(), .sum = array_of(aside), .term = array_of(sink), .carries = true});
  }
}

void TileAccumulator::finish() const {
  for (const auto& [sink, aside] : sums_) sink.add_(aside);
}

}  // namespace zerotrain
