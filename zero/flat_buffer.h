#pragma once

#include "core/ledger.h"
#include "zero/layout.h"

namespace zerotrain {

// One kind of state of one group: the whole flat buffer, or only this rank's shard of it.
class FlatBuffer {
 public:
  FlatBuffer() = default;
  FlatBuffer(Ledger& ledger, Category category, const ParameterGroup& group, bool cut, DType dtype)
      : buffer_(ledger.allocate(category, cut ? group.shard_size : group.whole_size, dtype)),
        cut_(cut) {}

  const Buffer& buffer() const { return buffer_; }

  // The same elements, whichever way it is placed.
  Buffer own(const Extent& extent) const {
    return buffer_.slice(Range{0, extent.size}.shifted(cut_ ? extent.in_shard : extent.in_whole));
  }

 private:
  Buffer buffer_;
  bool cut_ = false;
};

// For each group, the start of its slot; an undefined buffer for a group that has none.
inline Buffers allocate_slots(Ledger& ledger, const Layout& layout, const SlotPlan& plan) {
  Buffers slots;
  for (const int64_t size : plan.slot_sizes) {
    slots.push_back(ledger.allocate(Category::kSlots, size, layout.options.dtype));
  }
  Buffers of_group(layout.groups.size());
  for (size_t g = 0; g < of_group.size(); ++g) {
    const int slot = plan.slot_of_tenant[g];
    if (slot >= 0) of_group[g] = slots[slot].slice({0, layout.groups[g].whole_size});
  }
  return of_group;
}

}  // namespace zerotrain
