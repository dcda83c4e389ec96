#pragma once

#include "zero/gradients.h"
#include "zero/weights.h"

namespace zerotrain {

// Runs a micro-batch through the blocks. Autograd works inside a block; between blocks the schedule
// is written out here, so every rank issues the same collectives whatever its data did.
class BlockWalker {
 public:
  BlockWalker(const Model& model, const Layout& layout, Stream& compute, Weights& weights,
              Gradients& gradients, bool recompute);

  // The last block's outputs, with no gradients.
  Tensors infer(const BlockContext& context);

  // Forward and backward. Returns the loss.
  at::Tensor train(const BlockContext& context, MicroStep micro_step);

 private:
  // What a block's backward needs.
  struct Activations {
    Tensors inputs;
    std::optional<Tensors> outputs;  // absent if forward is still to be run, or run again
  };

  // Runs `work` on the compute stream with the block's weights, while `next` block's are gathered.
  void with_weights(int block, int next, Buffers writes, Stream::Work work);
  Tensors forward(int block, const Tensors& inputs, const BlockContext& context) const;

  const Model& model_;
  Stream& compute_;
  Weights& weights_;
  Gradients& gradients_;
  bool recompute_;
  std::vector<Tensors> block_weights_;
};

}  // namespace zerotrain
