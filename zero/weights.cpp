#include "zero/weights.h"

#include <cmath>

namespace zerotrain {

Weights::Weights(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier,
                 Mesh& mesh, const Kernels& kernels)
    : layout_(layout),
      device_(memory_tracker.device()),
      copier_(copier),
      mesh_(mesh),
      kernels_(kernels),
      occupants_(layout.gather_buffers.buffer_sizes.size(), -1) {
  const Buffers gather_buffers = allocate_pool(memory_tracker, layout.gather_buffers);
  const Buffers packed_buffers = allocate_pool(memory_tracker, layout.packed_buffers);
  for (size_t g = 0; g < layout.groups.size(); ++g) {
    const ParameterGroup& group = layout.groups[g];
    const FlatBuffer stored(memory_tracker, group, layout.storage[g].weights);
    const Buffer& pooled = group.packing ? packed_buffers[g] : gather_buffers[g];
    groups_.push_back({stored,
                       pooled.defined() ? FlatBuffer(pooled, group, /*unsharded=*/true) : stored,
                       gather_buffers[g].defined() ? gather_buffers[g] : stored.buffer()});
  }
}

// A GPU's stream cannot wait for the host; the thread that submits to it must. So an all-gather
// that depends on the host is submitted only after the previous block, which keeps the GPU busy
// meanwhile.
bool Weights::waits_for_host(int group) const {
  return layout_.offloads_weights(group) ||
         (layout_.groups[group].trainable && layout_.options.offloads_optimizer());
}

void Weights::upload(int group) {
  Group& state = groups_[group];
  if (state.progress != Progress::kNone) return;
  if (const int index = layout_.gather_buffers.buffer_of_group[group]; index >= 0) {
    if (const int before = std::exchange(occupants_[index], group); before >= 0)
      groups_[before].progress = Progress::kNone;
  }
  state.progress = Progress::kUploading;
  if (!layout_.offloads_weights(group)) return;
  for (size_t b = 0; b < layout_.groups[group].buckets.size(); ++b)
    copier_.copy(state.gathered.own(b), state.stored.own(b));
}

void Weights::gather(int group) {
  upload(group);
  Group& state = groups_[group];
  if (std::exchange(state.progress, Progress::kUnsharded) == Progress::kUnsharded) return;
  const ParameterGroup& layout = layout_.groups[group];
  const FlatBuffer& parts = layout_.offloads_weights(group) ? state.gathered : state.stored;
  Buffers gathered_buckets;
  Buffers own;
  for (size_t b = 0; b < layout.buckets.size(); ++b) {
    gathered_buckets.push_back(
        state.gathered.buffer().slice(layout.stored(layout.buckets[b].unsharded)));
    own.push_back(parts.own(b));
  }
  if (layout.is_sharded())
    mesh_.state(layout.expert_parallel).gather.all_gather(gathered_buckets, own);
  for (size_t b = 0; layout.packing && b < layout.buckets.size(); ++b) {
    const Buffer& gathered = gathered_buckets[b];
    const Buffer out = state.unsharded.slice(layout.buckets[b].unsharded);
    device_.gather().submit(
        {"expand"}, {.reads = {gathered}, .writes = {out}},
        [expand = kernels_.expand_nf4, packing = *layout.packing, count = layout.parts, gathered,
         out] { expand(packing.expansion(gathered.tensor(), out.tensor(), count)); });
  }
}

void Weights::prefetch(int block) {
  for (const int group : layout_.blocks[block].groups) {
    // The one all-gather buffer is in use, but 4-bit weights are uploaded to another.
    if (layout_.fills_on_demand(group) && layout_.packed_buffers.buffer_of_group[group] < 0)
      continue;
    waits_for_host(group) ? upload(group) : gather(group);
  }
}

Buffers Weights::fetch(int block) {
  Buffers buffers;
  for (const int group : layout_.blocks[block].groups) {
    gather(group);
    buffers.push_back(unsharded(group));
  }
  return buffers;
}

// This acts only in the test mode that fills released buffers with NaN. An all-gather buffer that
// is not shared keeps its weights, as it does in a normal run.
void Weights::release(int block) {
  if (!device_.poisons()) return;
  const std::vector<int>& buffer_of = layout_.gather_buffers.buffer_of_group;
  for (const int group : layout_.blocks[block].groups) {
    if (buffer_of[group] < 0 || std::ranges::count(buffer_of, buffer_of[group]) == 1) continue;
    device_.compute().fill(unsharded(group), NAN);
    groups_[group].progress = Progress::kNone;
  }
}

void Weights::publish(int group) {
  groups_[group].progress = Progress::kNone;
  if (layout_.gather_buffers.buffer_of_group[group] < 0 && !waits_for_host(group)) gather(group);
}

}  // namespace zerotrain
