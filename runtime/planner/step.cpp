#include "runtime/planner/step.h"

namespace zerotrain {

StepShape::StepShape(const MemorySettings& settings, PassBounds bounds, int64_t sample_tokens)
    : tokens(settings.batch.micro_batch * settings.micro_batches() * sample_tokens),
      passes(settings.micro_batches()) {
  if (!bounds.fills()) return;
  const auto parts_of = [&](int64_t samples, int64_t most_tokens) {
    return ceil_div(samples, std::max<int64_t>(most_tokens / sample_tokens, 1));
  };
  passes = parts_of(tokens / sample_tokens, bounds.tokens);
  tiles = parts_of(ceil_div(tokens / sample_tokens, passes), bounds.tile_tokens);
}

BlockTurns::BlockTurns(const Layout& layout) {
  const int last = static_cast<int>(layout.blocks.size()) - 1;
  const bool trains = layout.options.training;
  std::vector<int> occupants(layout.gather_buffers.buffer_sizes.size(), -1);
  const auto walk = [&](bool follows_update) {
    std::vector<BlockTurn> turns;
    std::vector<bool> is_stale(layout.groups.size(), follows_update);
    for (int place = 0; place <= 2 * last - std::min(layout.first_trained_block, last); ++place) {
      BlockTurn& turn = turns.emplace_back(
          BlockTurn{last - std::abs(last - place), place <= last, trains && place >= last});
      for (const int group : layout.blocks[turn.block].groups) {
        const int buffer = layout.gather_buffers.buffer_of_group[group];
        const bool is_evicted = buffer >= 0 && std::exchange(occupants[buffer], group) != group;
        if (is_evicted || (is_stale[group] && layout.groups[group].trainable))
          turn.fetched.push_back(group);
        is_stale[group] = false;
      }
    }
    return turns;
  };
  walk(false);
  first = walk(true);
  later = walk(false);
}

GroupBytes::GroupBytes(const Layout& layout, int group) {
  const ZeroOptions& zero = layout.options;
  const ParameterGroup& own = layout.groups[group];
  const GroupStorage& storage = layout.storage[group];
  const Sharding& shards = layout.sharding_of(group);
  const int64_t shard =
      storage.weights.allocation.bytes() / (storage.weights.unsharded ? own.parts : 1);
  if (own.is_sharded()) gathered = shard * own.parts;
  if (layout.offloads_weights(group)) uploaded = shard;
  if (!own.trainable) return;

  reduces_every_pass = shards.gradients;
  reduced = own.unsharded_size * size_of(zero.communication_dtype);
  laps = shards.optimizer ? 1 : 2;
  delivers_every_pass = !storage.gradient;
  to_replicas = reduced / own.parts;
  if (zero.offloads_weights() != zero.offloads_optimizer()) updated_over_pcie = shard;
  if (!zero.offloads_optimizer()) return;
  const DType sent = shards.ranks.all.size > 1 ? zero.communication_dtype : zero.dtype;
  downloaded = own.shard_size() * size_of(storage.gradient ? zero.sum_dtype() : sent);
}

int64_t bytes_in_a_pass(const Cost::Collectives& collectives, const MemorySettings& settings) {
  return collectives.forward_bytes + collectives.backward_bytes +
         (settings.recompute >= Recompute::kBlock ? collectives.recomputed_bytes() : 0);
}

}  // namespace zerotrain
