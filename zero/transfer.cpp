#include "zero/transfer.h"

namespace zerotrain {
namespace {

constexpr int64_t kStagingElements = int64_t{1} << 21;
static_assert(kStagingElements % kMomentBlock == 0);

// A part of a local shard that fits a staging buffer, and the buffer that it goes through.
struct Chunk {
  LocalShard local_shard;
  Buffer staging;
};

std::vector<LocalShard> parts_of(const LocalShard& local_shard) {
  const int64_t size = local_shard.slice.size();
  std::vector<LocalShard> parts;
  for (int64_t begin = 0; begin < size; begin += kStagingElements)
    parts.push_back(local_shard.part({begin, std::min(begin + kStagingElements, size)}));
  return parts;
}

std::vector<Chunk> chunks_of(const std::vector<LocalShard>& local_shards,
                             MemoryTracker& memory_tracker) {
  int64_t longest = 0;
  for (const LocalShard& local_shard : local_shards)
    longest = std::max({longest, local_shard.slice.size(), local_shard.data.size()});
  longest = std::min(longest, kStagingElements);
  const auto allocate = [&] {
    return memory_tracker.allocate({.count = longest, .place = {Memory::kHost}});
  };
  const std::array staging = {allocate(), allocate()};

  std::vector<Chunk> chunks;
  for (const LocalShard& local_shard : local_shards) {
    for (const LocalShard& part : parts_of(local_shard)) {
      const Buffer buffer = staging[chunks.size() % 2].reinterpret(part.data.dtype());
      chunks.push_back({part, buffer.slice({0, part.data.size()})});
    }
  }
  return chunks;
}

// `data` is the local shard's, or a copy of it on the host.
void pass_on(const LocalShard& local_shard, const Buffer& data, const SliceSink& sink) {
  const Slice& slice = local_shard.slice;
  data.wait();
  if (!local_shard.in_8_bits) return sink(slice, data.dtype(), data.tensor().data_ptr());
  std::vector<float> values(slice.size());
  decode_moments(*local_shard.in_8_bits, data.tensor().data_ptr(), slice.size(), values.data());
  sink(slice, DType::kFp32, values.data());
}

}  // namespace

void fill_shards(const std::vector<LocalShard>& local_shards, const SliceSource& source,
                 MemoryTracker& memory_tracker) {
  std::vector<float> values;
  for (const auto& [local_shard, staging] : chunks_of(local_shards, memory_tracker)) {
    const Slice& slice = local_shard.slice;
    staging.wait();
    if (const std::optional<Moment> moment = local_shard.in_8_bits) {
      values.resize(slice.size());
      source(slice, DType::kFp32, values.data());
      encode_moments(*moment, values.data(), slice.size(), staging.tensor().data_ptr());
    } else {
      source(slice, staging.dtype(), staging.tensor().data_ptr());
    }
    memory_tracker.device().copy(local_shard.data, staging);
  }
}

void drain_from_host(const std::vector<LocalShard>& local_shards, const SliceSink& sink) {
  for (const LocalShard& local_shard : local_shards) {
    for (const LocalShard& part : parts_of(local_shard)) pass_on(part, part.data, sink);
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
    pass_on(chunks[i].local_shard, chunks[i].staging, sink);
  }
}

}  // namespace zerotrain
