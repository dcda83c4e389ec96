// The blocks of a decoder-only language model.
#pragma once

#include "models/layers.h"

namespace zerotrain {

// What passes from one to the next. A table that the model has no use for is undefined.
struct Residual {
  static Residual from(const Tensors& inputs) { return {inputs[0], inputs[1], inputs[2]}; }
  Tensors as_outputs() const { return {hidden, rotary, sliding_rotary}; }

  at::Tensor hidden;  // [tokens, width]
  at::Tensor rotary;
  at::Tensor sliding_rotary;  // where the layers with a sliding window have their own
};

std::shared_ptr<Block> make_embedding_block(const Blueprint& blueprint);
std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index);
std::shared_ptr<Block> make_head_block(const Blueprint& blueprint);

}  // namespace zerotrain
