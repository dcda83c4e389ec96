#include "engine/block_walker.h"

#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>

#include "kernels/autograd.h"
#include "kernels/fp8/projection.h"
#include "zero/tile_accumulator.h"

namespace zerotrain {
namespace {

// Detaches a block's outputs, so that the next block's autograd graph starts at them.
Tensors as_leaves(const Tensors& outputs) {
  Tensors leaves;
  for (const at::Tensor& output : outputs) {
    leaves.push_back(output.defined() ? output.detach().requires_grad_(output.requires_grad())
                                      : output);
  }
  return leaves;
}

BlockContext for_recomputation(BlockContext context) {
  auto engine = std::make_shared<EngineContext>(*context.engine);
  engine->is_recomputing = true;
  context.engine = std::move(engine);
  return context;
}

Tensors gradients_of(const Tensors& leaves) {
  Tensors gradients;
  for (const at::Tensor& leaf : leaves) gradients.push_back(leaf.defined() ? leaf.grad() : leaf);
  return gradients;
}

}  // namespace

BlockWalker::BlockWalker(const Model& model, const Layout& layout, MemoryTracker& memory_tracker,
                         Weights& weights, Gradients& gradients, Recompute recompute)
    : model_(model),
      layout_(layout),
      device_(memory_tracker.device().aten()),
      compute_(memory_tracker.device().compute()),
      weights_(weights),
      gradients_(gradients),
      recompute_(recompute),
      first_trained_(std::min(layout.first_trained_block, static_cast<int>(model.size()) - 1)),
      last_(static_cast<int>(model.size()) - 1),
      stash_(memory_tracker, model.size()) {
  for (const BlockLayout& block : layout.blocks) {
    Tensors& tensors = block_weights_.emplace_back();
    for (const ParameterPlace& place : block.parameters) {
      tensors.push_back(place.view_in(weights.unsharded(place.group))
                            .requires_grad_(layout.groups[place.group].trainable));
    }
  }
  attach_gradients(true);
}

// Autograd adds in place to a gradient that exists, so it writes straight into the gradient
// buffers.
void BlockWalker::attach_gradients(bool attached) {
  for (size_t block = 0; block < block_weights_.size(); ++block) {
    for (size_t i = 0; i < block_weights_[block].size(); ++i) {
      const ParameterPlace& place = layout_.blocks[block].parameters[i];
      block_weights_[block][i].mutable_grad() =
          attached && layout_.groups[place.group].trainable
              ? place.view_in(gradients_.gradient_buffer(place.group))
              : at::Tensor();
    }
  }
}

std::exception_ptr BlockWalker::end_deferring() {
  defers_ = false;
  return std::exchange(out_of_memory_, nullptr);
}

void BlockWalker::unless_out_of_memory(const std::function<void()>& work) {
  if (!defers_) return work();
  try {
    if (!out_of_memory_) work();
  } catch (const c10::OutOfMemoryError&) {
    out_of_memory_ = std::current_exception();
  } catch (const std::bad_alloc&) {
    out_of_memory_ = std::current_exception();
  } catch (const CapacityError&) {
    out_of_memory_ = std::current_exception();
  }
}

void BlockWalker::with_weights(const Label& label, std::optional<int> next, Access access,
                               const Stream::Work& work) {
  std::ranges::move(weights_.fetch(label.block), std::back_inserter(access.reads));
  if (next) weights_.prefetch(*next);
  compute_.submit(label, access, [&] {
    const Fp8WeightCache fp8_weights;
    unless_out_of_memory(work);
  });
  weights_.release(label.block);
}

Tensors BlockWalker::forward(int block, const Tensors& inputs, const BlockContext& context) const {
  return model_[block]->forward(block_weights_[block], inputs, context);
}

std::vector<Tensors> BlockWalker::infer(Tiles tiles) {
  const c10::NoGradGuard no_gradients;
  std::vector<Tensors> values;
  for (const BlockContext& tile : tiles) values.push_back(tile.batch.inputs);
  for (int block = 0; block <= last_; ++block) {
    with_weights({.name = "forward", .block = block},
                 block < last_ ? std::optional(block + 1) : std::nullopt, {}, [&] {
                   for (size_t tile = 0; tile < tiles.size(); ++tile)
                     values[tile] = forward(block, values[tile], tiles[tile]);
                 });
  }
  if (out_of_memory_) values.clear();
  return values;
}

// A recomputed forward restores the random state, so that dropout draws the same mask again.
Tensors BlockWalker::outputs_for_backward(int block, Activations& kept, size_t tile,
                                          const BlockContext& context) const {
  if (!kept.outputs.empty()) return std::move(kept.outputs[tile]);
  if (kept.random_states.empty()) return forward(block, kept.inputs[tile], context);
  const at::Tensor present = random_state(device_);
  set_random_state(device_, kept.random_states[tile]);
  Tensors outputs = forward(block, kept.inputs[tile], context);
  set_random_state(device_, present);
  return outputs;
}

// This stops before the last block. That block's forward runs with its backward, once its gradient
// buffers are open, because a head computes its loss and its gradients together.
void BlockWalker::run_forward(Tiles tiles) {
  const c10::AutoGradMode with_gradients(true);
  tape_.assign(model_.size(), {});
  for (const BlockContext& tile : tiles) tape_[0].inputs.push_back(tile.batch.inputs);
  for (int block = 0; block < last_; ++block) {
    Activations& kept = tape_[block];
    with_weights({.name = "forward", .block = block}, block + 1, {}, [&] {
      for (size_t tile = 0; tile < tiles.size(); ++tile) {
        if (recompute_ >= Recompute::kBlock) kept.random_states.push_back(random_state(device_));
        Tensors outputs = forward(block, kept.inputs[tile], tiles[tile]);
        tape_[block + 1].inputs.push_back(as_leaves(outputs));
        if (recompute_ < Recompute::kBlock) kept.outputs.push_back(std::move(outputs));
      }
    });
    if (block < first_trained_) {
      kept = {};
    } else if (recompute_ == Recompute::kBlockFromHost && block + 1 < last_) {
      unless_out_of_memory([&] { stash_.put(block, kept.inputs); });
    }
  }
}

bool BlockWalker::is_summed_in_matmul(const ParameterPlace& place, MicroStep micro_step) const {
  const Buffer sum = gradients_.summed_in_matmul(place.group, micro_step);
  return sum.defined() && place.offset < sum.size();
}

Tensors BlockWalker::unzeroed_gradients(int block, MicroStep micro_step) const {
  Tensors gradient_buffers;
  for (size_t i = 0; i < block_weights_[block].size(); ++i) {
    const ParameterPlace& place = layout_.blocks[block].parameters[i];
    if (gradients_.begins_sum(place.group, block, micro_step) &&
        place.offset < layout_.groups[place.group].unzeroed_size &&
        !is_summed_in_matmul(place, micro_step))
      gradient_buffers.push_back(block_weights_[block][i].grad());
  }
  return gradient_buffers;
}

void BlockWalker::redirect_gradients(int block, MicroStep micro_step, PassSums& sums) const {
  for (size_t i = 0; i < block_weights_[block].size(); ++i) {
    const ParameterPlace& place = layout_.blocks[block].parameters[i];
    if (!is_summed_in_matmul(place, micro_step)) continue;
    sums.redirect(block_weights_[block][i].grad(),
                  place.view_in(gradients_.summed_in_matmul(place.group, micro_step)));
  }
}

Buffers BlockWalker::with_sums(Buffers gradient_buffers, int block, MicroStep micro_step) const {
  for (const int group : layout_.blocks[block].groups) {
    if (Buffer sum = gradients_.summed_in_matmul(group, micro_step); sum.defined())
      gradient_buffers.push_back(std::move(sum));
  }
  return gradient_buffers;
}

void BlockWalker::run_blocks_backward(Tiles tiles, MicroStep micro_step, const Seeds& seeds) {
  const c10::AutoGradMode with_gradients(true);
  std::vector<Tensors> upstream(tiles.size());
  for (int block = last_; block >= first_trained_; --block) {
    std::optional<int> next;
    if (block > first_trained_) {
      next = block - 1;
      unless_out_of_memory(
          [&] { tape_[*next].arriving = stash_.take(*next, tape_[*next].inputs); });
    }
    Activations kept = std::move(tape_[block]);
    const Buffers gradient_buffers = gradients_.open(block, micro_step);
    const Buffers written = with_sums(gradient_buffers, block, micro_step);
    with_weights({.name = "backward", .block = block}, next, {kept.arriving, written}, [&] {
      const TileAccumulator tile_accumulator(tiles.front().engine->kernels, gradient_buffers,
                                             tiles.size());
      UnzeroedGradients unzeroed(unzeroed_gradients(block, micro_step));
      PassSums sums(micro_step.in_matmul.value_or(SumScales()));
      redirect_gradients(block, micro_step, sums);
      for (size_t tile = 0; tile < tiles.size(); ++tile) {
        if (tile > 0) tile_accumulator.between_tiles();
        const BlockContext context = block < last_ ? for_recomputation(tiles[tile]) : tiles[tile];
        const Tensors outputs = outputs_for_backward(block, kept, tile, context);
        run_backward(outputs, block == last_ ? seeds(outputs) : upstream[tile]);
        unzeroed.zero_the_unclaimed();
        upstream[tile] = gradients_of(std::exchange(kept.inputs[tile], {}));
      }
      tile_accumulator.finish();
      sums.finish();
    });
    gradients_.close(block, micro_step);
  }
}

Tensors BlockWalker::train(Tiles tiles, MicroStep micro_step) {
  run_forward(tiles);
  Tensors losses;
  run_blocks_backward(tiles, micro_step, [&](const Tensors& outputs) -> Tensors {
    const at::Tensor& loss = losses.emplace_back(summed_loss_in(outputs).detach());
    return {at::full_like(loss, tiles.front().engine->loss_weight)};
  });
  return losses;
}

Tensors BlockWalker::begin(const BlockContext& context) {
  run_forward({&context, 1});
  const c10::NoGradGuard no_gradients;
  Tensors outputs;
  with_weights({.name = "forward", .block = last_}, std::nullopt, {}, [&] {
    tape_[last_].random_states = {random_state(device_)};
    outputs = forward(last_, tape_[last_].inputs.front(), context);
  });
  return outputs;
}

void BlockWalker::finish(const BlockContext& context, const Tensors& output_gradients,
                         MicroStep micro_step) {
  run_blocks_backward({&context, 1}, micro_step,
                      [&](const Tensors& /*outputs*/) { return output_gradients; });
}

const at::Tensor& summed_loss_in(const Tensors& outputs) {
  if (outputs.size() != 1 || outputs[0].numel() != 1)
    throw InputError("the last block must return one scalar, the summed loss");
  return outputs[0];
}

}  // namespace zerotrain
