#pragma once

#include "comm/communicator.h"
#include "zero/flat_buffer.h"

namespace zerotrain {

// The weights that blocks compute with, and their gathering. All ranks must make the same calls.
class Weights {
 public:
  Weights(const Layout& layout, Ledger& ledger, Communicator& gather);

  // What this rank keeps of a group.
  const FlatBuffer& stored(int group) const { return stored_[group]; }
  // Where a group is whole while a block uses it. The place never changes, so what autograd saved
  // in forward is valid again after the gather for backward.
  const Buffer& whole(int group) const { return whole_[group]; }

  // Starts gathering what the block needs, unless it is there already. Returns the buffers for its
  // work to declare.
  Buffers fetch(int block);
  void release(int block);

  // Call after changing this rank's part of `stored(group)`.
  void publish(int group);

 private:
  void gather(int group);
  int& occupant_of_slot(int group) {
    return occupants_[layout_.weight_slots.slot_of_tenant[group]];
  }

  const Layout& layout_;
  Device& device_;
  Communicator& gather_;
  std::vector<FlatBuffer> stored_;
  Buffers whole_;
  std::vector<int> occupants_;  // the group whose current weights each slot holds, or -1
};

}  // namespace zerotrain
