#include "zero/flat_buffer.h"

namespace zerotrain {

FlatBuffer::FlatBuffer(const Buffer& memory, const ParameterGroup& group, bool whole)
    : buffer_(memory) {
  for (const Stripe& stripe : group.stripes)
    parts_.push_back(memory.slice(group.stored(whole ? stripe.own : stripe.in_shard)));
}

FlatBuffer::FlatBuffer(Ledger& ledger, const ParameterGroup& group, const Storage& storage) {
  const Memory memory = storage.allocation.place.memory;
  if (memory == Memory::kDevice) {
    *this = {ledger.allocate(storage.allocation), group, storage.whole};
  } else if (memory == Memory::kHost) {
    const Buffer shard = ledger.allocate(storage.allocation);
    for (const Stripe& stripe : group.stripes)
      parts_.push_back(shard.split_off(group.stored(stripe.in_shard)));
  } else {
    // One by one, so that each starts on a block of the disk.
    for (const Stripe& stripe : group.stripes) {
      Allocation part = storage.allocation;
      part.count = group.stored(stripe.in_shard).size();
      parts_.push_back(ledger.allocate(part));
    }
  }
}

Buffers allocate_slots(Ledger& ledger, const Slots& slots) {
  Buffers memory;
  for (const int64_t size : slots.slot_sizes)
    memory.push_back(ledger.allocate({Category::kSlots, size, slots.dtype}));
  Buffers of_group(slots.slot_of_tenant.size());
  for (size_t g = 0; g < of_group.size(); ++g) {
    const int slot = slots.slot_of_tenant[g];
    if (slot >= 0) of_group[g] = memory[slot].slice({0, slots.tenant_sizes[g]});
  }
  return of_group;
}

}  // namespace zerotrain
