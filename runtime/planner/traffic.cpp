#include "runtime/planner/traffic.h"

namespace zerotrain {
namespace {

// A division of the job's ranks into rings of `size` ranks, whose members lie `stride` apart.
struct Rings {
  int64_t size = 1;
  int64_t stride = 1;
};

class TrafficCounter {
 public:
  TrafficCounter(int64_t ranks, int64_t ranks_a_host)
      : ranks_(ranks), ranks_a_host_(ranks_a_host) {}

  // In one lap, each rank sends all but one part of `bytes` to the next.
  void add_laps(Rings rings, int64_t laps, int64_t bytes) {
    const int64_t sent = laps * (bytes - bytes / rings.size);
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const bool is_last = rank / rings.stride % rings.size == rings.size - 1;
      const int64_t next = rank + (is_last ? 1 - rings.size : 1) * rings.stride;
      (rank / ranks_a_host_ == next / ranks_a_host_ ? traffic.within_hosts
                                                    : traffic.between_hosts) += sent;
    }
  }

  Traffic traffic;

 private:
  int64_t ranks_;
  int64_t ranks_a_host_;
};

// How often a step fetches each parameter group, given what the previous step left in the
// all-gather buffers.
std::vector<int64_t> fetches_of(const Layout& layout, int64_t passes) {
  const int last = static_cast<int>(layout.blocks.size()) - 1;
  std::vector<int> occupants(layout.gather_buffers.buffer_sizes.size(), -1);
  std::vector<int64_t> fetches(layout.groups.size());
  const auto walk = [&](int64_t times) {
    for (int turn = 0; turn <= 2 * last - std::min(layout.first_trained_block, last); ++turn) {
      for (const int group : layout.blocks[last - std::abs(last - turn)].groups) {
        const int buffer = layout.gather_buffers.buffer_of_group[group];
        if (buffer >= 0 && std::exchange(occupants[buffer], group) != group)
          fetches[group] += times;
      }
    }
  };
  walk(0);
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    if (!layout.groups[group].trainable) continue;
    std::ranges::replace(occupants, group, -1);
    if (layout.gather_buffers.buffer_of_group[group] < 0) fetches[group] = 1;
  }
  walk(1);
  walk(passes - 1);
  return fetches;
}

// The bytes of a group's local shard that a step copies between a rank's device and its host.
int64_t copied_bytes(const Layout& layout, int group, int64_t fetches, int64_t passes) {
  const ZeroOptions& zero = layout.options;
  const GroupStorage& storage = layout.storage[group];
  const int64_t weights = storage.weights.allocation.bytes() /
                          (storage.weights.unsharded ? layout.groups[group].parts : 1);
  int64_t bytes = zero.offloads_weights() ? fetches * weights : 0;
  if (!layout.groups[group].trainable) return bytes;
  if (zero.offloads_weights() != zero.offloads_optimizer()) bytes += weights;  // for the update
  if (!zero.offloads_optimizer()) return bytes;
  const DType reduced = layout.ranks.size > 1 ? zero.communication_dtype : zero.dtype;
  return bytes + layout.groups[group].shard_size() *
                     (storage.gradient ? size_of(zero.sum_dtype()) : passes * size_of(reduced));
}

}  // namespace

Traffic traffic_of(const Model& model, const Workload& workload, const MemorySettings& settings,
                   StepShape step) {
  const ZeroOptions& zero = settings.zero;
  const Layout layout(model, zero, {.size = static_cast<int>(settings.batch.data_ranks)});
  const std::vector<int64_t> fetches = fetches_of(layout, step.passes);
  const int64_t tensor = workload.parallelism.size;
  TrafficCounter counter(tensor * layout.ranks.size, workload.local_ranks);
  Traffic& traffic = counter.traffic;
  int64_t gathered = 0;
  int64_t reduced = 0;
  int64_t reduced_across_replicas = 0;
  for (int g = 0; g < std::ssize(layout.groups); ++g) {
    const ParameterGroup& group = layout.groups[g];
    traffic.to_and_from_host += copied_bytes(layout, g, fetches[g], step.passes);
    if (group.is_sharded()) {
      gathered += fetches[g] * group.stored({0, group.unsharded_size}).size() *
                  size_of(layout.storage[g].weights.allocation.dtype);
    }
    if (!group.trainable) continue;
    const int64_t bytes = group.unsharded_size * size_of(zero.communication_dtype);
    reduced += bytes * (layout.shards_gradients ? step.passes : 1);
    reduced_across_replicas += bytes / group.parts * (layout.storage[g].gradient ? 1 : step.passes);
  }
  const int64_t hidden = step.tokens * workload.architecture.hidden_size * size_of(zero.dtype);
  if (settings.recompute == Recompute::kBlockFromHost)
    traffic.to_and_from_host += 2 * hidden * (workload.architecture.depth() - 1);

  const Rings sharing{layout.shard_size, tensor};
  counter.add_laps(sharing, 1, gathered);
  // An all-reduce takes two laps.
  counter.add_laps(sharing, layout.shards_optimizer ? 1 : 2, reduced);
  counter.add_laps({layout.replicas(), tensor * layout.shard_size}, 2, reduced_across_replicas);
  const Cost::AllReduces in_layers =
      cost_of(model, {.tokens = step.tokens, .element_bytes = size_of(zero.dtype)}).all_reduces;
  const int64_t recomputed = settings.recompute >= Recompute::kBlock
                                 ? in_layers.forward_bytes - in_layers.unread_bytes
                                 : 0;
  counter.add_laps({tensor, 1}, 2, in_layers.forward_bytes + recomputed + in_layers.backward_bytes);
  return traffic;
}

}  // namespace zerotrain
