// The blocks of a decoder-only language model.
#pragma once

#include "models/layers.h"

namespace zerotrain {

// What passes from one to the next. What the model has no use for is undefined.
struct Residual {
  static Residual from(const Tensors& in) {
    return {in[0], {in[1], in[2]}, {in[3], in[4]}, in[5], in[6]};
  }
  Tensors as_outputs() const {
    return {hidden, rotary[0], rotary[1], lent[0], lent[1], embedded, routing};
  }

  at::Tensor hidden;                 // [tokens, width]
  std::array<at::Tensor, 2> rotary;  // a table for each of the architecture's
  std::array<at::Tensor, 2> lent;    // keys and values, for layers with the same of those
  at::Tensor embedded;               // the first `hidden`
  at::Tensor routing;                // as in feed_forward/balancing.h
};

std::shared_ptr<Block> make_embedding_block(const Blueprint& blueprint);
std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index);
std::shared_ptr<Block> make_head_block(const Blueprint& blueprint);

}  // namespace zerotrain
