#pragma once

#include "engine/blocks/engine_context.h"
#include "zero/gradients.h"
#include "zero/input_stash.h"
#include "zero/weights.h"

namespace zerotrain {

// Activation checkpointing: what backward recomputes instead of keeping it from forward.
enum class Recompute : uint8_t {
  kNone,
  kElementwise,
  kBlock,
  kBlockFromHost,  // as kBlock, with the blocks' inputs offloaded to the host
};

// A rank ran out of memory. All ranks throw this together, with their state as the last step left
// it.
class StepAbandoned : public CapacityError {
 public:
  using CapacityError::CapacityError;
};

// Returns the last block's loss. Throws InputError unless `outputs` is one scalar.
const at::Tensor& summed_loss_in(const Tensors& outputs);

// One BlockContext for each tile of a pass.
using Tiles = std::span<const BlockContext>;

// Runs a pass through the blocks, each over all the tiles in turn. Autograd works inside a block;
// between blocks the schedule is written out here, so every rank issues the same collectives
// whatever its data did.
class BlockWalker {
 public:
  BlockWalker(const Model& model, const Layout& layout, MemoryTracker& memory_tracker,
              Weights& weights, Gradients& gradients, Recompute recompute);

  // Points each weight's `grad` at its gradient buffer, or clears it so that the buffers can be
  // freed.
  void attach_gradients(bool attached);

  // From this call until `end_deferring`, running out of memory only skips the remaining
  // computation. Passes give no results, but still issue their collectives, so that no rank waits
  // for this one. That does not work for blocks that issue collectives themselves.
  void defer_out_of_memory() { defers_ = true; }
  // Returns the deferred error, if there was one.
  std::exception_ptr end_deferring();

  // Returns the last block's outputs for each tile, without gradients.
  std::vector<Tensors> infer(Tiles tiles);

  // Runs forward and backward, and returns each tile's loss.
  Tensors train(Tiles tiles, MicroStep micro_step);

  // `begin` and `finish` are the two halves of `train`, for a loss that the caller computes between
  // them. `begin` returns the last block's outputs. `finish` takes their gradients, and recomputes
  // that block.
  Tensors begin(const BlockContext& context);
  void finish(const BlockContext& context, const Tensors& output_gradients, MicroStep micro_step);

 private:
  // What a block's backward needs, by tile.
  struct Activations {
    std::vector<Tensors> inputs;
    std::vector<Tensors> outputs;  // empty if backward must run the forward itself
    Tensors random_states;         // from before the forward, if it will be recomputed
    Buffers arriving;              // inputs on their way back from the host
  };
  // Gives the gradients of the last block's outputs for a tile.
  using Seeds = std::function<Tensors(const Tensors& outputs)>;

  // Runs `work` on the compute stream with the block's weights, and prefetches those of block
  // `next`.
  void with_weights(const Label& label, std::optional<int> next, Access access,
                    const Stream::Work& work);
  void unless_out_of_memory(const std::function<void()>& work);
  void run_forward(Tiles tiles);
  bool is_summed_in_matmul(const ParameterPlace& place, MicroStep micro_step) const;
  Tensors unzeroed_gradients(int block, MicroStep micro_step) const;
  void redirect_gradients(int block, MicroStep micro_step, PassSums& sums) const;
  Buffers with_sums(Buffers gradient_buffers, int block, MicroStep micro_step) const;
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
