#include "runtime/block_walker.h"

#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>

#include "kernels/autograd.h"

namespace zerotrain {
namespace {

// With a version counter of its own, so that refilling the slot does not look to autograd like a
// change to what it saved.
at::Tensor view_of_parameter(const Buffer& flat, const ParameterPlace& place) {
  return flat.tensor()
      .narrow(0, place.offset, element_count(place.shape))
      .view(place.shape)
      .variable_data();
}

// The start of the next block's graph.
Tensors as_leaves(const Tensors& outputs) {
  Tensors leaves;
  for (const at::Tensor& output : outputs) {
    leaves.push_back(output.defined() ? output.detach().requires_grad_(output.requires_grad())
                                      : output);
  }
  return leaves;
}

Tensors gradients_of(const Tensors& leaves) {
  Tensors gradients;
  for (const at::Tensor& leaf : leaves) gradients.push_back(leaf.defined() ? leaf.grad() : leaf);
  return gradients;
}

}  // namespace

BlockWalker::BlockWalker(const Model& model, const Layout& layout, Ledger& ledger, Weights& weights,
                         Gradients& gradients, Recompute recompute)
    : model_(model),
      compute_(ledger.device().compute()),
      weights_(weights),
      gradients_(gradients),
      recompute_(recompute),
      first_trained_(std::min(layout.first_trained_block, static_cast<int>(model.size()) - 1)),
      last_(static_cast<int>(model.size()) - 1),
      stash_(ledger, model.size()) {
  for (const BlockLayout& block : layout.blocks) {
    Tensors& tensors = block_weights_.emplace_back();
    for (const ParameterPlace& place : block.parameters) {
      const at::Tensor& weight =
          tensors.emplace_back(view_of_parameter(weights.whole(place.group), place));
      if (!layout.groups[place.group].trainable) continue;
      // Autograd adds to a gradient that exists, in place.
      weight.requires_grad_().mutable_grad() =
          view_of_parameter(gradients.sink(place.group), place);
    }
  }
}

void BlockWalker::with_weights(const Label& label, std::optional<int> next, Access access,
                               Stream::Work work) {
  std::ranges::move(weights_.fetch(label.block), std::back_inserter(access.reads));
  if (next) weights_.prefetch(*next);
  compute_.submit(label, access, std::move(work));
  weights_.release(label.block);
}

Tensors BlockWalker::forward(int block, const Tensors& inputs, const BlockContext& context) const {
  return model_[block]->forward(block_weights_[block], inputs, context);
}

Tensors BlockWalker::infer(const BlockContext& context) {
  const c10::NoGradGuard no_gradients;
  Tensors values = context.batch.inputs;
  for (int block = 0; block <= last_; ++block) {
    with_weights({.name = "forward", .block = block},
                 block < last_ ? std::optional(block + 1) : std::nullopt, {},
                 [&] { values = forward(block, values, context); });
  }
  return values;
}

// The last block's forward runs with its backward, once its gradient is open: a head computes both
// at once.
std::vector<BlockWalker::Activations> BlockWalker::run_forward(const BlockContext& context) {
  std::vector<Activations> tape = {{context.batch.inputs}};
  for (int block = 0; block < last_; ++block) {
    with_weights({.name = "forward", .block = block}, block + 1, {}, [&] {
      Tensors outputs = forward(block, tape[block].inputs, context);
      tape.push_back({as_leaves(outputs)});
      if (recompute_ < Recompute::kBlock) tape[block].outputs = std::move(outputs);
    });
    if (block < first_trained_) {
      tape[block] = {};
    } else if (recompute_ == Recompute::kBlockFromHost && block + 1 < last_) {
      stash_.put(block, tape[block].inputs);
    }
  }
  return tape;
}

at::Tensor BlockWalker::train(const BlockContext& context, MicroStep micro_step) {
  const c10::AutoGradMode with_gradients(true);
  std::vector<Activations> tape = run_forward(context);
  at::Tensor loss;
  Tensors upstream;
  for (int block = last_; block >= first_trained_; --block) {
    std::optional<int> next;
    if (block > first_trained_) {
      next = block - 1;
      tape[*next].arriving = stash_.take(*next, tape[*next].inputs);
    }
    Activations kept = std::move(tape[block]);
    with_weights({.name = "backward", .block = block}, next,
                 {kept.arriving, gradients_.open(block, micro_step)}, [&] {
                   if (!kept.outputs) kept.outputs = forward(block, kept.inputs, context);
                   if (block == last_) {
                     if (kept.outputs->size() != 1 || kept.outputs->front().numel() != 1) {
                       throw InputError("the last block must return one scalar, the summed loss");
                     }
                     loss = kept.outputs->front().detach();
                     upstream = {at::full_like(loss, context.loss_weight)};
                   }
                   run_backward(*kept.outputs, upstream);
                   upstream = gradients_of(kept.inputs);
                 });
    gradients_.close(block, micro_step);
  }
  return loss;
}

}  // namespace zerotrain
