#include "zero/flat_buffer.h"

namespace zerotrain {
namespace {

Range own_range(const ParameterGroup& group, const Bucket& bucket, bool unsharded) {
  return group.stored(unsharded ? bucket.own : bucket.in_shard);
}

}  // namespace

FlatBuffer::FlatBuffer(const Buffer& memory, const ParameterGroup& group, bool unsharded)
    : buffer_(memory) {
  for (const Bucket& bucket : group.buckets)
    parts_.push_back(memory.slice(own_range(group, bucket, unsharded)));
}

FlatBuffer::FlatBuffer(MemoryTracker& memory_tracker, const ParameterGroup& group,
                       const Storage& storage) {
  const Memory memory = storage.allocation.place.memory;
  const Buffer all =
      memory == Memory::kDisk ? Buffer() : memory_tracker.allocate(storage.allocation);
  if (memory == Memory::kDevice) buffer_ = all;
  for (const Bucket& bucket : group.buckets) {
    const Range own =
        storage.is_8bit_moment ? bucket.moment_words : own_range(group, bucket, storage.unsharded);
    // On the disk each part is allocated separately, so that it starts on a block.
    Allocation part = storage.allocation;
    part.count = own.size();
    parts_.push_back(memory == Memory::kDevice ? all.slice(own)
                     : memory == Memory::kHost ? all.split_off(own)
                                               : memory_tracker.allocate(part));
  }
}

Buffers allocate_pool(MemoryTracker& memory_tracker, const BufferPool& pool) {
  Buffers memory;
  for (const int64_t size : pool.buffer_sizes)
    memory.push_back(memory_tracker.allocate({Category::kGatherBuffers, size, pool.dtype}));
  Buffers of_group(pool.buffer_of_group.size());
  for (size_t g = 0; g < of_group.size(); ++g) {
    const int index = pool.buffer_of_group[g];
    if (index >= 0) of_group[g] = memory[index].slice({0, pool.group_sizes[g]});
  }
  return of_group;
}

}  // namespace zerotrain
