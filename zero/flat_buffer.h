#pragma once

#include "zero/layout.h"

namespace zerotrain {

// One kind of state of one parameter group: the unsharded flat buffer, or this rank's shard of it.
class FlatBuffer {
 public:
  FlatBuffer() = default;
  FlatBuffer(MemoryTracker& memory_tracker, const ParameterGroup& group, const Storage& storage);
  // Wraps device memory that is already allocated.
  FlatBuffer(const Buffer& memory, const ParameterGroup& group, bool unsharded);

  // The contiguous buffer, which only state on the device has. On the host or the disk each
  // bucket's part is a separate buffer, so that one part can be copied while another is updated.
  const Buffer& buffer() const { return buffer_; }

  // This rank's part of a bucket.
  const Buffer& own(size_t bucket) const { return parts_[bucket]; }

 private:
  Buffer buffer_;
  Buffers parts_;
};

// Allocates the pool, and returns for each parameter group as much of its buffer as it needs. A
// group that does not use the pool gets an undefined buffer.
Buffers allocate_pool(MemoryTracker& memory_tracker, const BufferPool& pool);

}  // namespace zerotrain
