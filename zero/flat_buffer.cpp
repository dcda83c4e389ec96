#include "zero/flat_buffer.h"

namespace zerotrain {

FlatBuffer::FlatBuffer(const Buffer& memory, const ParameterGroup& group, bool unsharded)
    : buffer_(memory) {
  for (const Bucket& bucket : group.buckets)
    parts_.push_back(memory.slice(group.stored(unsharded ? bucket.own : bucket.in_shard)));
}

FlatBuffer::FlatBuffer(MemoryTracker& memory_tracker, const ParameterGroup& group,
                       const Storage& storage) {
  const Memory memory = storage.allocation.place.memory;
  if (memory == Memory::kDevice) {
    *this = {memory_tracker.allocate(storage.allocation), group, storage.unsharded};
  } else if (memory == Memory::kHost) {
    const Buffer shard = memory_tracker.allocate(storage.allocation);
    for (const Bucket& bucket : group.buckets)
      parts_.push_back(shard.split_off(group.stored(bucket.in_shard)));
  } else {
    // Each part is allocated separately, so that it starts on a block of the disk.
    for (const Bucket& bucket : group.buckets) {
      Allocation part = storage.allocation;
      part.count = group.stored(bucket.in_shard).size();
      parts_.push_back(memory_tracker.allocate(part));
    }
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
