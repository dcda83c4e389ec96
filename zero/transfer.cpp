#include "zero/transfer.h"

namespace zerotrain {
namespace {

constexpr int64_t kStagingElements = int64_t{1} << 21;

// A holding short enough for a staging buffer, and the one that it goes through.
struct Piece {
  LocalShard local_shard;
  Buffer staging;
};

std::vector<Piece> pieces_of(const std::vector<LocalShard>& local_shards,
                             MemoryTracker& memory_tracker) {
  int64_t longest = 0;
  for (const LocalShard& local_shard : local_shards)
    longest = std::max(longest, local_shard.slice.size());
  longest = std::min(longest, kStagingElements);
  const auto allocate = [&] {
    return memory_tracker.allocate({.count = longest, .place = {Memory::kHost}});
  };
  const std::array staging = {allocate(), allocate()};

  std::vector<Piece> pieces;
  for (const auto& [slice, data] : local_shards) {
    for (int64_t begin = 0; begin < slice.size(); begin += longest) {
      const Range part{begin, std::min(begin + longest, slice.size())};
      pieces.push_back(
          {{slice.subslice(part), data.slice(part)},
           staging[pieces.size() % 2].reinterpret(data.dtype()).slice({0, part.size()})});
    }
  }
  return pieces;
}

}  // namespace

void fill_shards(const std::vector<LocalShard>& local_shards, const SliceSource& source,
                 MemoryTracker& memory_tracker) {
  for (const auto& [local_shard, staging] : pieces_of(local_shards, memory_tracker)) {
    staging.wait();
    source(local_shard.slice, staging.dtype(), staging.tensor().data_ptr());
    memory_tracker.device().copy(local_shard.data, staging);
  }
}

void drain_shards(const std::vector<LocalShard>& local_shards, const SliceSink& sink,
                  MemoryTracker& memory_tracker) {
  const std::vector<Piece> pieces = pieces_of(local_shards, memory_tracker);
  const auto start = [&](size_t i) {
    if (i < pieces.size())
      memory_tracker.device().copy(pieces[i].staging, pieces[i].local_shard.data);
  };
  start(0);
  for (size_t i = 0; i < pieces.size(); ++i) {
    start(i + 1);
    const Buffer& staging = pieces[i].staging;
    staging.wait();
    sink(pieces[i].local_shard.slice, staging.dtype(), staging.tensor().data_ptr());
  }
}

}  // namespace zerotrain
