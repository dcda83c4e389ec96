#pragma once

#include <memory>

#include "comm/backends/transport.h"
#include "device/device.h"

namespace zerotrain {

// A running hash of the collectives that a rank has issued, in their order. NCCL deadlocks when
// ranks use their communicators in different orders. CPU ranks would not deadlock, so they compare
// their hashes to catch that mistake.
class IssueOrder {
 public:
  void add(uint64_t step) { hash_ = (hash_ ^ step) * 0x100000001B3ULL; }
  // 52 bits of the hash, which a double holds exactly.
  double fingerprint() const { return static_cast<double>(hash_ >> 12); }

 private:
  uint64_t hash_ = 0;
};

// Collectives among a group of ranks, on one stream. Calls return once the work is submitted. All
// ranks of the group must make the same calls in the same order.
class Communicator {
 public:
  // A group of one needs no transport.
  Communicator(Group group, Stream& stream, std::shared_ptr<Transport> transport, IssueOrder& order,
               int id);

  // The same communicator, whose collectives count in another order.
  Communicator counted_in(IssueOrder& order) const {
    return {group_, stream_, transport_, order, id_};
  }

  int rank() const { return group_.index; }
  int size() const { return group_.size(); }
  Stream& stream() const { return stream_; }

  // `unsharded` has an equal part for each rank. `part` may be this rank's part of it.
  void all_gather(const Buffer& unsharded, const Buffer& part);
  // Sums over the ranks. Afterwards `unsharded` is undefined, except for `part` if that lies in it.
  void reduce_scatter(const Buffer& part, const Buffer& unsharded);
  // These overloads run the collective on several pairs of buffers in one launch.
  void all_gather(const Buffers& unsharded, const Buffers& parts);
  void reduce_scatter(const Buffers& parts, const Buffers& unsharded);
  void all_reduce(const Buffer& values);
  void broadcast(const Buffer& values, int root);
  // Sends `to[i]` rows of `sent` to rank i, and puts the `from[i]` rows that it sends in
  // `received`. Both tensors are in the order of the ranks.
  void all_to_all(const Buffer& received, const RowCounts& from, const Buffer& sent,
                  const RowCounts& to);

  // Blocks the host until every rank's stream has come this far.
  void barrier(Device& device);

 private:
  enum class Collective : uint8_t { kAllGather, kReduceScatter, kAllReduce, kBroadcast, kAllToAll };

  void issue(Collective collective, const Access& access, Stream::Work work);

  Group group_;
  Stream& stream_;
  std::shared_ptr<Transport> transport_;
  IssueOrder& order_;
  int id_;
};

}  // namespace zerotrain
