// A pass is one walk over the blocks. The loss is a mean over a step's tokens, so how its samples
// are grouped into passes changes nothing but rounding.
#pragma once

#include <functional>

#include "engine/blocks/engine_context.h"

namespace zerotrain {

// A sample that is longer than a bound goes alone.
struct PassBounds {
  int64_t tokens = 0;       // 0 keeps the micro-batches as they are given
  int64_t tile_tokens = 0;  // that a block works on at once

  bool fills() const { return tokens > 0; }
  bool tiles() const { return tile_tokens < tokens; }
  bool operator==(const PassBounds&) const = default;
};

std::vector<Pass> one_pass_each(std::span<const Batch> micro_batches);

// Something that is not to be split.
struct Load {
  int64_t tokens = 0;
  double cost = 0;
};

// Places in a list of loads, in increasing order.
using Share = std::vector<int64_t>;

// Into few rounds of a share for each rank, with costs as even as may be. It takes no more rounds
// than dealing the loads in turn would need.
std::vector<Share> balance(std::span<const Load> loads, int64_t most_tokens, int64_t ranks = 1);

// One rank's pass, in tiles that `batch_of` makes.
Pass tiled(const Share& share, std::span<const Load> loads, int64_t tile_tokens,
           const std::function<Batch(const Share&)>& batch_of);

// The same for batches of `training_batch` that one rank has been given.
std::vector<Pass> merged(std::span<const Batch> micro_batches, PassBounds bounds);

}  // namespace zerotrain
