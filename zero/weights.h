#pragma once

#include "comm/mesh.h"
#include "zero/flat_buffer.h"
#include "zero/offload_copier.h"

namespace zerotrain {

// The weights that blocks compute with. As needed, they are uploaded from the host, all-gathered,
// and dequantized from 4 bits. All ranks must make the same calls.
class Weights {
 public:
  Weights(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier, Mesh& mesh,
          const Kernels& kernels);

  // What this rank keeps of a group.
  const FlatBuffer& stored(int group) const { return groups_[group].stored; }
  // The group's unsharded weights, while a block uses them. Their address never changes, so what
  // autograd saved in forward is valid again after the all-gather for backward.
  const Buffer& unsharded(int group) const { return groups_[group].unsharded; }

  // Starts to upload or all-gather the block's weights, unless they are there already.
  void prefetch(int block);
  // Submits whatever `prefetch` has not, and returns the buffers that the block's work must
  // declare.
  Buffers fetch(int block);
  void release(int block);

  // Call after changing this rank's part of `stored(group)`.
  void publish(int group);

 private:
  enum class Progress : uint8_t { kNone, kUploading, kUnsharded };

  struct Group {
    FlatBuffer stored;
    FlatBuffer gathered;  // unsharded, but not yet dequantized
    Buffer unsharded;
    Progress progress = Progress::kNone;
  };

  void upload(int group);
  void gather(int group);
  bool waits_for_host(int group) const;

  const Layout& layout_;
  Device& device_;
  OffloadCopier& copier_;
  Mesh& mesh_;
  const Kernels& kernels_;
  std::vector<Group> groups_;
  std::vector<int> occupants_;  // the group that last took each all-gather buffer, or -1
};

}  // namespace zerotrain
