#pragma once

#include "engine/blocks/engine_context.h"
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

// A rank ran out of memory. All ranks throw this together, with their state as the last step left
// it.
class StepAbandoned : public CapacityError {
 public:
  using CapacityError::CapacityError;
};

// Throws InputError unless they are one scalar.
const at::Tensor& summed_loss_in(const Tensors& outputs);

// What the blocks are told of each tile of a pass.
using Tiles = std::span<const BlockContext>;

// Runs a pass through the blocks, each over all the tiles in turn. Autograd works inside a block;
// between blocks the schedule is written out here, so every rank issues the same collectives
// whatever its data did.
class BlockWalker {
 public:
  BlockWalker(const Model& model, const Layout& layout, MemoryTracker& memory_tracker,
              Weights& weights, Gradients& gradients, Recompute recompute);

  // Points the weights' gradients at the sinks; or at nothing, so that those can be let go.
  void attach_gradients(bool attached);

  // Between these two, running out of memory only ends the arithmetic. Passes still issue their
  // collectives, so that no rank waits for this one, and give no results. That does not work for
  // blocks that issue collectives themselves. The second returns the error, if there was one.
  void defer_out_of_memory() { defers_ = true; }
  std::exception_ptr end_deferring();

  // The last block's outputs for each tile, with no gradients.
  std::vector<Tensors> infer(Tiles tiles);

  // Forward and backward. Returns each tile's loss.
  Tensors train(Tiles tiles, MicroStep micro_step);

  // The same in two halves, for a loss that is computed between them. The first returns the last
  // block's outputs, and the second takes their gradients and runs that block again.
  Tensors begin(const BlockContext& context);
  void finish(const BlockContext& context, const Tensors& output_gradients, MicroStep micro_step);

 private:
  // What a block's backward needs, by tile.
  struct Activations {
    std::vector<Tensors> inputs;
    std::vector<Tensors> outputs;  // none if forward is still to be run, or run again
    Tensors random_states;         // that forward began with, if it is to be run again
    Buffers arriving;              // inputs on their way back from the host
  };
  // Gives the gradients of the last block's outputs for a tile.
  using Seeds = std::function<Tensors(const Tensors& outputs)>;

  // Runs `work` on the compute stream with the block's weights, while `next` block's are gathered.
  void with_weights(const Label& label, std::optional<int> next, Access access,
                    const Stream::Work& work);
  void unless_out_of_memory(const std::function<void()>& work);
  void run_forward(Tiles tiles);
  Tensors unzeroed_gradients(int block, MicroStep micro_step) const;
  void run_blocks_backward(Tiles tiles, MicroStep micro_step, const Seeds& seeds);
  Tensors outputs_for_backward(int block, Activations& kept, size_t tile,
                               const BlockContext& context) const;
  Tensors forward(int block, const Tensors& inputs, const BlockContext& context) const;

  const Model& model_;
  const Layout& layout_;
  at::Device device_;
  Stream& compute_;
  Weights& weights_;
  Gradients& gradients_;
  Recompute recompute_;
  int first_trained_;
  int last_;
  InputStash stash_;
  std::vector<Tensors> block_weights_;
  std::vector<Activations> tape_;  // by block, between forward and backward
  bool defers_ = false;
  std::exception_ptr out_of_memory_;
};

}  // namespace zerotrain
