// What a step of a run consists of, as far as its traffic and its time depend on that.
#pragma once

#include "runtime/planner/footprint.h"

namespace zerotrain {

// One rank's step on typical samples.
struct StepShape {
  StepShape(const MemorySettings& settings, PassBounds bounds, int64_t sample_tokens);

  int64_t tile_tokens() const { return ceil_div(tokens, passes * tiles); }

  int64_t tokens;
  int64_t passes;
  int64_t tiles = 1;  // in each pass
};

// A block's turn in a pass.
struct BlockTurn {
  int block = 0;
  bool has_forward = false;
  bool has_backward = false;
  std::vector<int> fetched;  // the groups whose weights are not at hand
};

// The turns of a step's first pass, and of each later one. They differ in what the previous pass
// has left in the all-gather buffers.
struct BlockTurns {
  explicit BlockTurns(const Layout& layout);

  std::vector<BlockTurn> first;
  std::vector<BlockTurn> later;
};

// The bytes that one rank moves for one parameter group.
struct GroupBytes {
  GroupBytes(const Layout& layout, int group);

  // Each time that the group is fetched.
  int64_t gathered = 0;
  int64_t uploaded = 0;
  // Each time that its gradient is reduced, which is after every pass or only after the last.
  bool reduces_every_pass = false;
  int64_t reduced = 0;
  int laps = 1;  // of that reduction around its ring
  // The same for its shard of the gradient, on its way to the replicas and to the optimizer.
  bool delivers_every_pass = false;
  int64_t to_replicas = 0;
  int64_t downloaded = 0;
  // Once a step, the weights cross PCIe if they do not lie with the optimizer.
  int64_t updated_over_pcie = 0;
};

// The bytes of a kind of collective inside the blocks, in forward, recomputation and backward.
int64_t bytes_in_a_pass(const Cost::Collectives& collectives, const MemorySettings& settings);

}  // namespace zerotrain
