#include "zero/transfer.h"

namespace zerotrain {
namespace {

constexpr int64_t kStagingElements = int64_t{1} << 21;

// A part of a local shard that fits a staging buffer, and the buffer that it goes through.
struct Chunk {
  LocalShard local_shard;
  Buffer staging;
};

std::vector<Chunk> chunks_of(const std::vector<LocalShard>& local_shards,
                             MemoryTracker& memory_tracker) {
  int64_t longest = 0;
  for (const LocalShard& local_shard : local_shards)
    longest = std::max(longest, local_shard.slice.size());
  longest = std::min(longest, kStagingElements);
  const auto allocate = [&] {
    return memory_tracker.allocate({.count = longest, .place = {Memory::kHost}});
  };
  const std::array staging = {allocate(), allocate()};

  std::vector<Chunk> chunks;
  for (const auto& [slice, data] : local_shards) {
    for (int64_t begin = 0; begin < slice.size(); begin += longest) {
      const Range part{begin, std::min(begin + longest, slice.size())};
      chunks.push_back(
          {{slice.subslice(part), data.slice(part)},
           staging[chunks.size() % 2].reinterpret(data.dtype()).slice({0, part.size()})});
    }
  }
  return chunks;
}

}  // namespace

void fill_shards(const std::vector<LocalShard>& local_shards, const SliceSource& source,
                 MemoryTracker& memory_tracker) {
  for (const auto& [local_shard, staging] : chunks_of(local_shards, memory_tracker)) {
    staging.wait();
    source(local_shard.slice, staging.dtype(), staging.tensor().data_ptr());
    memory_tracker.device().copy(local_shard.data, staging);
  }
}

void drain_shards(const std::vector<LocalShard>& local_shards, const SliceSink& sink,
                  MemoryTracker& memory_tracker) {
  const std::vector<Chunk> chunks = chunks_of(local_shards, memory_tracker);
  const auto start = [&](size_t i) {
    if (i < chunks.size())
      memory_tracker.device().copy(chunks[i].staging, chunks[i].local_shard.data);
  };
  start(0);
  for (size_t i = 0; i < chunks.size(); ++i) {
    start(i + 1);
    const Buffer& staging = chunks[i].staging;
    staging.wait();
    sink(chunks[i].local_shard.slice, staging.dtype(), staging.tensor().data_ptr());
  }
}

}  // namespace zerotrain
