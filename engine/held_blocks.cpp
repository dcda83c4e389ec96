#include "engine/held_blocks.h"

#include <c10/core/GradMode.h>

namespace zerotrain {

Allocation allocation_to_hold(const Layout& layout, int group) {
  return {Category::kWeights, layout.groups[group].unsharded_size, layout.options.dtype};
}

// A block is held with all its groups or with none, since fetching it fetches them all.
std::set<int> groups_to_hold(const Layout& layout, Range blocks, int64_t budget) {
  std::set<int> held;
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    std::vector<int> wanted;
    int64_t bytes = 0;
    bool is_sharded = false;
    for (const int group : layout.blocks[block].groups) {
      if (layout.gather_buffers.buffer_of_group[group] < 0 || held.contains(group)) continue;
      wanted.push_back(group);
      bytes += allocation_to_hold(layout, group).bytes();
      is_sharded |= layout.groups[group].is_sharded();
    }
    if (!is_sharded && bytes > budget) continue;
    held.insert(wanted.begin(), wanted.end());
    if (!is_sharded) budget -= bytes;
  }
  return held;
}

HeldBlocks::HeldBlocks(const Model& model, const Layout& layout, MemoryTracker& memory_tracker,
                       Weights& weights, Range blocks, int64_t budget)
    : model_(model), compute_(memory_tracker.device().compute()), weights_(weights) {
  const std::set<int> to_hold = groups_to_hold(layout, blocks, budget);
  std::map<int, Buffer> copies;
  for (int block = 0; block < std::ssize(model); ++block) {
    weights.fetch(block);
    for (const int group : layout.blocks[block].groups) {
      if (!to_hold.contains(group) || copies.contains(group)) continue;
      copies[group] = memory_tracker.allocate(allocation_to_hold(layout, group));
      compute_.copy(copies[group], weights.unsharded(group));
    }
    weights.release(block);
  }

  const auto buffer_of = [&](int group) {
    return copies.contains(group) ? copies.at(group) : weights.unsharded(group);
  };
  for (auto block = static_cast<int>(blocks.begin); block < blocks.end; ++block) {
    Held& held = blocks_.emplace_back(Held{block});
    for (const int group : layout.blocks[block].groups) {
      held.buffers.push_back(buffer_of(group));
      held.is_fetched |=
          layout.gather_buffers.buffer_of_group[group] >= 0 && !copies.contains(group);
    }
    for (const ParameterPlace& place : layout.blocks[block].parameters)
      held.weights.push_back(place.view_in(buffer_of(place.group)));
  }
}

Tensors HeldBlocks::forward(Tensors inputs, const BlockContext& context) {
  const c10::NoGradGuard no_gradients;
  for (auto held = blocks_.begin(); held != blocks_.end(); ++held) {
    if (held->is_fetched) weights_.fetch(held->block);
    if (const auto next = std::next(held); next != blocks_.end() && next->is_fetched)
      weights_.prefetch(next->block);
    compute_.submit({.name = "forward", .block = held->block}, {.reads = held->buffers},
                    [&] { inputs = model_[held->block]->forward(held->weights, inputs, context); });
    if (held->is_fetched) weights_.release(held->block);
  }
  return inputs;
}

}  // namespace zerotrain
