// Moves a rank's state to or from the host, through two small pinned staging buffers: one is copied
// while the other is read or written.
#pragma once

#include "core/slice.h"
#include "zero/optimizer.h"

namespace zerotrain {

// Wraps a SliceSource or a SliceSink, so that each call tells the job that this rank is not stuck.
template <class Transfer>
Transfer with_progress(Transfer transfer, const Job& job) {
  return [transfer = std::move(transfer), &job](const Slice& slice, DType dtype, auto* data) {
    job.advance();
    transfer(slice, dtype, data);
  };
}

void fill_shards(const std::vector<LocalShard>& local_shards, const SliceSource& source,
                 MemoryTracker& memory_tracker);

// Passes the local shards to `sink` in order, in chunks.
void drain_shards(const std::vector<LocalShard>& local_shards, const SliceSink& sink,
                  MemoryTracker& memory_tracker);

// The same for local shards that are in the host's memory already.
void drain_from_host(const std::vector<LocalShard>& local_shards, const SliceSink& sink);

}  // namespace zerotrain
