#pragma once

#include "comm/mesh.h"
#include "zero/flat_buffer.h"

namespace zerotrain {

// Where a micro-batch stands among those of its step.
struct MicroStep {
  bool first = true;
  bool last = true;
};

// Takes gradients from backward to their sum over micro-batches and ranks. Cut gradients are
// reduced after every micro-batch, and whole ones after the last. All ranks must make the same
// calls.
class Gradients {
 public:
  Gradients(const Layout& layout, Ledger& ledger, Mesh& mesh);

  // The buffer that backward adds a trainable group's gradient to. It never changes.
  const Buffer& sink(int group) const { return sinks_[group]; }
  // After a step's last micro-batch and `reconcile_replicas`, this rank's part of it is the sum.
  const FlatBuffer& stored(int group) const { return stored_[group]; }

  // Around a block's backward. `open` returns the buffers for that work to declare; `close` starts
  // the reduction, which overlaps the next block.
  Buffers open(int block, MicroStep micro_step);
  void close(int block, MicroStep micro_step);

  // Gives the tensor-parallel ranks that hold the same parameter the same gradient, to the bit.
  void reconcile_replicas();

 private:
  bool has_slot(int group) const { return layout_.gradient_slots.slot_of_tenant[group] >= 0; }
  void deposit(const Buffer& target, const Buffer& gradient, bool overwrite);
  void reduce(int group, const Buffer& whole, bool overwrite);

  const Layout& layout_;
  Device& device_;
  Mesh& mesh_;
  Buffers sinks_;
  std::vector<FlatBuffer> stored_;
  Buffer staging_;
};

}  // namespace zerotrain
