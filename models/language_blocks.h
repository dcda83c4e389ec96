// The blocks of a decoder-only language model.
#pragma once

#include "models/block_parts.h"

namespace zerotrain {

// What passes from one block to the next. A tensor that the model has no use for is undefined.
struct Residual {
  static Residual from(const Tensors& in) {
    return {in[0], {in[1], in[2]}, {in[3], in[4]}, in[5], in[6]};
  }
  Tensors as_outputs() const {
    return {hidden, rope[0], rope[1], shared_kv[0], shared_kv[1], embedded, routing};
  }

  at::Tensor hidden;                    // [tokens, hidden_size]
  std::array<at::Tensor, 2> rope;       // a table for each of Architecture::rope
  std::array<at::Tensor, 2> shared_kv;  // shared keys and values, indexed as `rope` is
  at::Tensor embedded;                  // the first layer's input
  at::Tensor routing;                   // see sublayers/balancing.h
};

// A block of a language model. It takes the batches of token_batch.h.
class LanguageBlock : public Block {
 public:
  virtual Cost cost(const PlannedBatch& batch) const = 0;
  virtual std::vector<CachedTensor> cached_tensors() const { return {}; }

  std::span<const Parameter> parameters() const final { return parameters_.all(); }
  ActivationBytes activation_bytes(const PlannedBatch& batch) const final {
    const Cost own = cost(batch);
    return {own.output_bytes, own.saved_bytes, own.scratch_bytes};
  }

 protected:
  ParameterList parameters_;
};

std::shared_ptr<Block> make_embedding_block(const Blueprint& blueprint);
std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index);
std::shared_ptr<Block> make_head_block(const Blueprint& blueprint);

}  // namespace zerotrain
