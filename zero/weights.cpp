#include "zero/weights.h"

#include <cmath>

namespace zerotrain {

Weights::Weights(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier,
                 Communicator& gather, const Kernels& kernels)
    : layout_(layout),
      device_(memory_tracker.device()),
      copier_(copier),
      gather_(gather),
      kernels_(kernels),
      occupants_(layout.gather_buffers.buffer_sizes.size(), -1) {
  const Buffers slots = allocate_pool(memory_tracker, layout.gather_buffers);
  const Buffers packed_buffers = allocate_pool(memory_tracker, layout.packed_buffers);
  for (size_t g = 0; g < layout.groups.size(); ++g) {
    const ParameterGroup& group = layout.groups[g];
    const FlatBuffer stored(memory_tracker, group, layout.storage[g].weights);
    const Buffer& slot = group.packing ? packed_buffers[g] : slots[g];
    groups_.push_back({stored, slot.defined() ? FlatBuffer(slot, group, /*whole=*/true) : stored,
                       slots[g].defined() ? slots[g] : stored.buffer()});
  }
}

// A GPU's stream cannot wait for the host; the thread that submits to it must. So such a gather is
// submitted only after the block before, which keeps the GPU busy meanwhile.
bool Weights::waits_for_host(int group) const {
  return layout_.options.offloads_weights() ||
         (layout_.groups[group].trainable && layout_.options.offloads_optimizer());
}

void Weights::upload(int group) {
  Group& state = groups_[group];
  if (state.progress != Progress::kNone) return;
  if (const int slot = layout_.gather_buffers.buffer_of_group[group]; slot >= 0) {
    if (const int before = std::exchange(occupants_[slot], group); before >= 0)
      groups_[before].progress = Progress::kNone;
  }
  state.progress = Progress::kUploading;
  if (!layout_.options.offloads_weights()) return;
  for (size_t s = 0; s < layout_.groups[group].buckets.size(); ++s)
    copier_.copy(state.gathered.own(s), state.stored.own(s));
}

void Weights::gather(int group) {
  upload(group);
  Group& state = groups_[group];
  if (std::exchange(state.progress, Progress::kWhole) == Progress::kWhole) return;
  const ParameterGroup& layout = layout_.groups[group];
  const FlatBuffer& parts = layout_.options.offloads_weights() ? state.gathered : state.stored;
  Buffers wholes;
  Buffers own;
  for (size_t s = 0; s < layout.buckets.size(); ++s) {
    wholes.push_back(state.gathered.buffer().slice(layout.stored(layout.buckets[s].whole)));
    own.push_back(parts.own(s));
  }
  if (layout.is_sharded()) gather_.all_gather(wholes, own);
  for (size_t s = 0; layout.packing && s < layout.buckets.size(); ++s) {
    const Buffer& gathered = wholes[s];
    const Buffer out = state.whole.slice(layout.buckets[s].whole);
    device_.gather().submit(
        {"expand"}, {.reads = {gathered}, .writes = {out}},
        [expand = kernels_.expand_nf4, packing = *layout.packing, count = layout.parts, gathered,
         out] { expand(packing.expansion(gathered.tensor(), out.tensor(), count)); });
  }
}

void Weights::prefetch(int block) {
  for (const int group : layout_.blocks[block].groups)
    waits_for_host(group) ? upload(group) : gather(group);
}

Buffers Weights::fetch(int block) {
  Buffers buffers;
  for (const int group : layout_.blocks[block].groups) {
    gather(group);
    buffers.push_back(whole(group));
  }
  return buffers;
}

// The test mode. A slot that is not shared keeps its weights, as it does otherwise.
void Weights::release(int block) {
  if (!device_.poisons()) return;
  const std::vector<int>& slots = layout_.gather_buffers.buffer_of_group;
  for (const int group : layout_.blocks[block].groups) {
    if (slots[group] < 0 || std::ranges::count(slots, slots[group]) == 1) continue;
    device_.compute().fill(whole(group), NAN);
    groups_[group].progress = Progress::kNone;
  }
}

void Weights::publish(int group) {
  groups_[group].progress = Progress::kNone;
  if (layout_.gather_buffers.buffer_of_group[group] < 0 && !waits_for_host(group)) gather(group);
}

}  // namespace zerotrain
