// Generation runs each block once for every token, so it cannot afford to all-gather the weights
// each time. A rank holds its own blocks' weights unsharded instead, for as long as it generates.
#pragma once

#include <set>

#include "zero/weights.h"

namespace zerotrain {

// The parameter groups that need a copy of their own. Sharded groups always get one. Offloaded and
// 4-bit groups get one while `budget` bytes last, and the others are fetched for every pass.
std::set<int> groups_to_hold(const Layout& layout, Range blocks, int64_t budget);

Allocation allocation_to_hold(const Layout& layout, int group);

// The engine's weights must not change while this lives.
class HeldBlocks {
 public:
  // Collective.
  HeldBlocks(const Model& model, const Layout& layout, MemoryTracker& memory_tracker,
             Weights& weights, Range blocks, int64_t budget);

  // Runs the blocks in turn, without gradients. It issues no collective but the blocks' own.
  Tensors forward(Tensors inputs, const BlockContext& context);

 private:
  struct Held {
    int block;
    Tensors weights;
    Buffers buffers;
    bool is_fetched = false;
  };

  const Model& model_;
  Stream& compute_;
  Weights& weights_;
  std::vector<Held> blocks_;
};

}  // namespace zerotrain
