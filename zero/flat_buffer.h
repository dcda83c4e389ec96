#pragma once

#include "zero/layout.h"

namespace zerotrain {

// One kind of state of one group: the whole flat buffer, or only this rank's shard of it.
class FlatBuffer {
 public:
  FlatBuffer() = default;
  FlatBuffer(MemoryTracker& memory_tracker, const ParameterGroup& group, const Storage& storage);
  // In device memory that somebody else has allocated.
  FlatBuffer(const Buffer& memory, const ParameterGroup& group, bool whole);

  // Only state on the device has one. Elsewhere each part stands alone, so that one can be copied
  // while another is updated.
  const Buffer& buffer() const { return buffer_; }

  // This rank's part of a stripe.
  const Buffer& own(size_t bucket) const { return parts_[bucket]; }

 private:
  Buffer buffer_;
  Buffers parts_;
};

// For each group, as much of its slot as it needs; an undefined buffer for a group that has none.
Buffers allocate_pool(MemoryTracker& memory_tracker, const BufferPool& slots);

}  // namespace zerotrain
