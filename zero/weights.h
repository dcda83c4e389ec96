#pragma once

#include "comm/communicator.h"
#include "zero/flat_buffer.h"
#include "zero/offload_copier.h"

namespace zerotrain {

// The weights that blocks compute with, and their way there: up from the host, gathered from the
// ranks, expanded from 4 bits. All ranks must make the same calls.
class Weights {
 public:
  Weights(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier,
          Communicator& gather, const Kernels& kernels);

  // What this rank keeps of a group.
  const FlatBuffer& stored(int group) const { return groups_[group].stored; }
  // Where a group is whole while a block uses it. The place never changes, so what autograd saved
  // in forward is valid again after the gather for backward.
  const Buffer& whole(int group) const { return groups_[group].whole; }

  // Starts bringing what the block needs, unless it is there already.
  void prefetch(int block);
  // Submits the rest of that work, and returns the buffers for the block's own work to declare.
  Buffers fetch(int block);
  void release(int block);

  // Call after changing this rank's part of `stored(group)`.
  void publish(int group);

 private:
  enum class Progress : uint8_t { kNone, kUploading, kWhole };

  struct Group {
    FlatBuffer stored;
    FlatBuffer gathered;  // whole, but still packed if it is stored so
    Buffer whole;
    Progress progress = Progress::kNone;
  };

  void upload(int group);
  void gather(int group);
  bool waits_for_host(int group) const;

  const Layout& layout_;
  Device& device_;
  OffloadCopier& copier_;
  Communicator& gather_;
  const Kernels& kernels_;
  std::vector<Group> groups_;
  std::vector<int> occupants_;  // the group that was last given each slot, or -1
};

}  // namespace zerotrain
