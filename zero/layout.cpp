#include "zero/layout.h"

#include <map>
#include <ranges>

namespace zerotrain {
namespace {

// Longer collectives are no faster, and would need a longer staging buffer.
constexpr int64_t kLargestBucket = int64_t{1} << 25;
// A rank's part of a bucket is offloaded in one copy. This length is enough for full speed, yet
// keeps the staging buffers small and lets the first update start soon.
constexpr int64_t kLongestOffloadedPart = int64_t{1} << 21;

std::vector<BlockLayout> place_blocks(const Model& model,
                                      const std::vector<ParameterGroup>& groups) {
  std::vector<BlockLayout> blocks(model.size());
  std::map<std::string, ParameterPlace> places;
  for (int g = 0; g < std::ssize(groups); ++g) {
    for (const int block : groups[g].blocks) blocks[block].groups.push_back(g);
    for (size_t i = 0; i < groups[g].parameters.size(); ++i) {
      const Parameter& parameter = groups[g].parameters[i];
      places[parameter.name] = {g, groups[g].offsets[i], parameter.shape};
    }
  }
  for (size_t block = 0; block < model.size(); ++block) {
    for (const Parameter& parameter : model[block]->parameters()) {
      blocks[block].parameters.push_back(places.at(parameter.name));
    }
  }
  return blocks;
}

// Block b takes time steps b and b + 1, so neighbouring blocks never share a buffer: one block is
// being gathered, or reduced, while the other computes.
GroupLifetime while_in_use(const ParameterGroup& group, int64_t size) {
  GroupLifetime lifetime{size, {}, group.expert_parallel};
  for (const int block : group.blocks) lifetime.time_steps.insert({block, block + 1});
  return lifetime;
}

GroupLifetime throughout(Range blocks, int64_t size) {
  GroupLifetime lifetime{size};
  for (int64_t time_step = blocks.begin; time_step <= blocks.end; ++time_step)
    lifetime.time_steps.insert(static_cast<int>(time_step));
  return lifetime;
}

void move_frozen_groups_to_host(Layout& layout) {
  std::vector<int> movable;
  for (int g = 0; g < std::ssize(layout.groups); ++g) {
    const ParameterGroup& group = layout.groups[g];
    const bool is_table =
        group.blocks.front() == 0 || group.blocks.back() + 1 == std::ssize(layout.blocks);
    if (!group.trainable && !layout.sharding_of(g).weights && (group.packing || is_table))
      movable.push_back(g);
  }
  std::ranges::stable_partition(movable, [&](int g) { return !layout.groups[g].packing; });
  for (const int g : movable | std::views::take(layout.options.frozen_groups_on_host))
    layout.storage[g].weights.allocation.place = {Memory::kHost};
}

GroupStorage storage_for(const Layout& layout, const ParameterGroup& group) {
  const ZeroOptions& zero = layout.options;
  const Sharding& shards = layout.sharding_of(group);
  const auto stored = [&](Category category, bool sharded, DType dtype, const Place& place) {
    const int64_t count =
        group.stored({0, sharded ? group.shard_size() : group.unsharded_size}).size();
    return Storage{{category, count, dtype, place}, !sharded};
  };
  const Place weights_place = zero.offloads_weights() ? zero.weights_place : Place{};
  GroupStorage storage{stored(Category::kWeights, shards.weights,
                              group.packing ? DType::kFp32 : zero.dtype, weights_place)};
  if (!group.trainable) return storage;

  // Tensor-parallel replicas must agree on their gradient before it leaves the device.
  if (!zero.offloads_optimizer() || !shards.gradients || group.replication.sets > 0)
    storage.gradient = stored(Category::kGradients, shards.gradients, zero.sum_dtype(), {});
  if (zero.offloads_optimizer())
    storage.offloaded_gradient =
        stored(Category::kGradients, true, zero.sum_dtype(), zero.optimizer_place);
  // Only the host touches the master weights and the moments, so pinning them would gain nothing.
  Place unpinned = zero.optimizer_place;
  unpinned.pinned = false;
  if (zero.master_dtype != zero.dtype || weights_place.memory != unpinned.memory)
    storage.master = stored(Category::kOptimizer, true, zero.master_dtype, unpinned);
  Storage moment = stored(Category::kOptimizer, true, zero.moment_dtype, unpinned);
  moment.is_8bit_moment = zero.has_8bit_moments;
  if (moment.is_8bit_moment && !group.buckets.empty())
    moment.allocation.count = group.buckets.back().moment_words.end;
  storage.moments.assign(zero.moments, moment);
  return storage;
}

// The last blocks' weights stay gathered, up to `live_parameters`, since backward needs them first.
// Never more than half of the model stays, so that no rank holds all of it. Expert-parallel groups
// take no part, since all ranks must come to the same result.
void plan_gather_buffers(Layout& layout) {
  int64_t model_size = 0;
  for (const ParameterGroup& group : layout.groups)
    model_size += group.expert_parallel ? 0 : group.unsharded_size;
  int64_t budget = std::min(layout.options.live_parameters, model_size / 2);

  std::vector<GroupLifetime> unsharded(layout.groups.size());
  std::vector<GroupLifetime> packed(layout.groups.size());
  for (auto g = static_cast<int>(layout.groups.size()); g-- > 0;) {
    const ParameterGroup& group = layout.groups[g];
    if (layout.fills_on_demand(g)) {
      unsharded[g] = {
          group.unsharded_size, {group.blocks.begin(), group.blocks.end()}, group.expert_parallel};
      if (group.packing && layout.offloads_weights(g)) {
        packed[g] = unsharded[g];
        packed[g].size = group.packing->words(group.unsharded_size);
      }
    }
    if (!layout.sharding_of(group).weights) continue;
    unsharded[g] = while_in_use(group, group.unsharded_size);
    if (group.packing) {
      packed[g] = while_in_use(group, group.packing->words(group.unsharded_size));
    } else if (group.unsharded_size <= budget && !group.expert_parallel) {
      unsharded[g] = throughout({0, std::ssize(layout.blocks)}, group.unsharded_size);
      budget -= group.unsharded_size;
    }
  }
  layout.gather_buffers = {assign_buffers(unsharded), layout.options.dtype};
  layout.packed_buffers = {assign_buffers(packed), DType::kFp32};
}

void plan_gradient_buffers(Layout& layout) {
  const ZeroOptions& zero = layout.options;
  layout.staging.dtype = zero.communication_dtype;

  std::vector<GroupLifetime> unsharded(layout.groups.size());
  std::vector<GroupLifetime> sums(layout.groups.size());
  for (size_t g = 0; g < layout.groups.size(); ++g) {
    const ParameterGroup& group = layout.groups[g];
    if (!group.trainable || group.buckets.empty()) continue;
    const Sharding& shards = layout.sharding_of(group);
    // Backward accumulates unsharded gradients in place, unless their sum needs another type or
    // stochastic rounding.
    const bool need_pool = shards.gradients || zero.sum_dtype() != zero.dtype ||
                           (zero.accumulates && zero.dtype != DType::kFp32);
    const DType reduced_from = shards.gradients ? zero.dtype : zero.sum_dtype();
    const bool casts = shards.ranks.all.size > 1 && reduced_from != zero.communication_dtype;
    // A tied parameter's gradient lives from its last block's backward to its first block's.
    if (need_pool)
      unsharded[g] =
          throughout({group.blocks.front(), group.blocks.back() + 1}, group.unsharded_size);
    if (shards.ranks.replicas().size > 1 && zero.sum_dtype() != zero.communication_dtype)
      layout.staging.count = std::max(layout.staging.count, group.buckets.front().own.size());
    if (!casts) continue;
    layout.staging.count = std::max(layout.staging.count, group.buckets.front().unsharded.size());
    if (!layout.storage[g].gradient) sums[g] = while_in_use(group, group.shard_size());
  }
  layout.gradient_buffers = {assign_buffers(unsharded), zero.dtype};
  layout.cast_buffers = {assign_buffers(sums), zero.communication_dtype};
}

// An update holds up to five staging buffers at once. Further buffers let the copies overlap it.
void plan_staging_rings(Layout& layout) {
  const ZeroOptions& zero = layout.options;
  const bool weights_on_disk =
      zero.offloads_weights() && zero.weights_place.memory == Memory::kDisk;
  const bool optimizer_on_disk =
      zero.offloads_optimizer() && zero.optimizer_place.memory == Memory::kDisk;
  // The staging buffers are sized for gradient accumulation even if none is planned, since an
  // engine does not reallocate them when it first meets a step of several micro-batches.
  const DType widest_sum = zero.accumulation_dtype.value_or(DType::kFp32);
  const int64_t element =
      optimizer_on_disk
          ? 4
          : std::max({size_of(zero.dtype), size_of(widest_sum), size_of(zero.communication_dtype)});
  int64_t trained_words = 0;
  int64_t words = 0;
  for (const ParameterGroup& group : layout.groups) {
    if (group.buckets.empty()) continue;
    const int64_t part = group.stored(group.buckets.front().in_shard).size();
    int64_t needed = group.packing ? part : part * element / 4;
    // The blocks of many tiny slices can take more than fp32 would.
    for (const Bucket& bucket : group.buckets) {
      if (optimizer_on_disk && zero.has_8bit_moments && group.trainable)
        needed = std::max(needed, bucket.moment_words.size());
    }
    if (group.trainable) trained_words = std::max(trained_words, needed);
    if (group.trainable || weights_on_disk) words = std::max(words, needed);
  }
  if (zero.offloads_weights() && !zero.offloads_optimizer())
    layout.device_ring = {{.count = trained_words}, 2};
  if (zero.offloads_optimizer() || weights_on_disk) {
    const bool pinned =
        (zero.offloads_optimizer() ? zero.optimizer_place : zero.weights_place).pinned;
    layout.host_ring = {{.count = words, .place = {Memory::kHost, pinned}},
                        optimizer_on_disk ? 16 : 6};
  }
}

}  // namespace

// The view has a version counter of its own. Otherwise autograd would take a refill of the
// all-gather buffer for a change to a tensor that it saved.
at::Tensor ParameterPlace::view_in(const Buffer& flat) const {
  return flat.tensor().narrow(0, offset, element_count(shape)).view(shape).variable_data();
}

Sharding::Sharding(const ZeroOptions& zero, const StateRanks& state_ranks)
    : ranks(state_ranks),
      optimizer(zero.stage >= 1 && ranks.shard_size > 1),
      gradients(zero.stage >= 2 && (ranks.shard_size > 1 || zero.offloads_optimizer())),
      weights(zero.stage >= 3 && (ranks.shard_size > 1 || zero.offloads_weights())) {}

Layout::Layout(const Model& model, const ZeroOptions& zero, const MeshPosition& position)
    : options(zero),
      sharding(zero, position.state(zero.shard_size_in_effect())),
      expert_sharding(zero, position.state(zero.shard_size_in_effect(), /*of_experts=*/true)),
      groups(group_parameters(model, zero.training)),
      blocks(place_blocks(model, groups)),
      first_trained_block(static_cast<int>(model.size())) {
  for (ParameterGroup& group : groups) {
    const Sharding& shards = sharding_of(group);
    // A frozen group has no optimizer state, so it is sharded only if weights are.
    const bool sharded = group.trainable ? shards.optimizer : shards.weights;
    const int parts = sharded ? shards.ranks.shard_size : 1;
    int64_t longest = std::min(zero.bucket_size, kLargestBucket);
    if (zero.offloads_weights() || (group.trainable && zero.offloads_optimizer()))
      longest = std::min(longest, kLongestOffloadedPart * parts);
    group.shard(shards.ranks.all.within(parts).rank, parts, longest);
    storage.push_back(storage_for(*this, group));
    if (group.trainable) first_trained_block = std::min(first_trained_block, group.blocks.front());
  }
  move_frozen_groups_to_host(*this);
  plan_gather_buffers(*this);
  plan_gradient_buffers(*this);
  plan_staging_rings(*this);
}

MemoryUsage Layout::usage() const {
  MemoryUsage total;
  for (const GroupStorage& group : storage) {
    total.add(group.weights.allocation);
    for (const auto* state : {&group.gradient, &group.offloaded_gradient, &group.master}) {
      if (*state) total.add((*state)->allocation);
    }
    for (const Storage& moment : group.moments) total.add(moment.allocation);
  }
  for (const BufferPool* pool :
       {&gather_buffers, &gradient_buffers, &packed_buffers, &cast_buffers}) {
    for (const int64_t size : pool->buffer_sizes)
      total.add({Category::kGatherBuffers, size, pool->dtype});
  }
  total.add(staging);
  for (const StagingRing* ring : {&device_ring, &host_ring}) total.add(ring->each, ring->count);
  return total;
}

}  // namespace zerotrain
