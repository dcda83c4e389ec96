#pragma once

#include "zero/gradients.h"
#include "zero/input_stash.h"
#include "zero/weights.h"

namespace zerotrain {

// What backward computes again instead of keeping it.
enum class Recompute : uint8_t {
  kNone,
  kElementwise,
  kBlock,
  kBlockFromHost,  // and the blocks' inputs wait on the host
};

// Runs a micro-batch through the blocks. Autograd works inside a block; between blocks the schedule
// is written out here, so every rank issues the same collectives whatever its data did.
class BlockWalker {
 public:
  BlockWalker(const Model& model, const Layout& layout, Ledger& ledger, Weights& weights,
              Gradients& gradients, Recompute recompute);

  // The last block's outputs, with no gradients.
  Tensors infer(const BlockContext& context);

  // Forward and backward. Returns the loss.
  at::Tensor train(const BlockContext& context, MicroStep micro_step);

 private:
  // What a block's backward needs.
  struct Activations {
    Tensors inputs;
    std::optional<Tensors> outputs;  // absent if forward is still to be run, or run again
    Buffers arriving;                // inputs on their way back from the host
  };

  // Runs `work` on the compute stream with the block's weights, while `next` block's are gathered.
  void with_weights(const Label& label, std::optional<int> next, Access access, Stream::Work work);
  std::vector<Activations> run_forward(const BlockContext& context);
  Tensors forward(int block, const Tensors& inputs, const BlockContext& context) const;

  const Model& model_;
  Stream& compute_;
  Weights& weights_;
  Gradients& gradients_;
  Recompute recompute_;
  int first_trained_;
  int last_;
  InputStash stash_;
  std::vector<Tensors> block_weights_;
};

}  // namespace zerotrain
