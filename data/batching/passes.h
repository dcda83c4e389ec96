// A pass is one forward and backward walk over the model's blocks. The loss is a mean over a step's
// tokens, so the grouping of the step's samples into passes changes only the rounding.
#pragma once

#include "engine/blocks/engine_context.h"

namespace zerotrain {

// A sample that is longer than a bound gets a pass, or a tile, to itself.
struct PassBounds {
  int64_t tokens = 0;       // the most in a pass; 0 keeps the micro-batches as they are given
  int64_t tile_tokens = 0;  // the most that a block works on at once

  bool fills() const { return tokens > 0; }
  bool tiles() const { return tile_tokens < tokens; }
  bool operator==(const PassBounds&) const = default;
};

std::vector<Pass> one_pass_each(std::span<const Batch> micro_batches);

// The size of a sample, or of a micro-batch that must stay together.
struct SampleCost {
  int64_t tokens = 0;
  double cost = 0;
};

// Indices into a list of samples, in increasing order.
using SampleIndices = std::vector<int64_t>;

// Divides the samples into batches of at most `most_tokens`, with costs as even as possible. The
// result is a few rounds of one batch for each rank, and never more rounds than assigning the
// samples round-robin would need.
std::vector<SampleIndices> balance(std::span<const SampleCost> samples, int64_t most_tokens,
                                   int64_t ranks = 1);

// Divides one rank's batch into the tiles of a pass.
std::vector<SampleIndices> tiles_of(const SampleIndices& rank_batch,
                                    std::span<const SampleCost> samples, PassBounds bounds);

// Regroups one rank's micro-batches, which `training_batch` made, into passes and tiles.
std::vector<Pass> merged(std::span<const Batch> micro_batches, PassBounds bounds);

}  // namespace zerotrain
