// Sequence parallelism, as in DeepSpeed-Ulysses. Each rank has some of a tile's tokens. A mixer
// needs whole sequences, but treats its heads independently, so around it an all-to-all trades
// tokens for heads, and another trades them back.
#pragma once

#include "models/block_parts.h"
#include "models/parallel/head_shares.h"

namespace zerotrain {

class HeadExchange {
 public:
  // A tensor that has an equal part for each query head, or for each key-value head.
  struct OfHeads {
    at::Tensor values;
    Range HeadShare::* heads;
  };

  // `heads` are this tensor-parallel rank's. Throws InputError unless the `fewest` query heads of
  // any tensor-parallel rank are enough for the sequence-parallel ranks.
  HeadExchange(HeadCounts heads, int64_t fewest, const MeshPosition& position);

  int64_t ranks() const { return std::ssize(shares_); }
  // The most heads that any rank mixes.
  HeadCounts most() const;
  // The heads that this rank mixes in this call.
  HeadShare own(const ForwardContext& context) const;
  // The rows of a weight that belong to those heads.
  at::Tensor own_rows(const OfHeads& weight, const ForwardContext& context) const;

  // Takes matrices with a row for each of this rank's tokens. Returns their columns for this rank's
  // heads, side by side, with a row for each of the tile's tokens.
  at::Tensor to_heads(const std::vector<OfHeads>& parts, const ForwardContext& context) const;
  // The reverse, for one matrix of the query heads.
  at::Tensor to_tokens(const at::Tensor& mixed, const ForwardContext& context) const;

 private:
  class Trade;

  HeadShare all_;
  std::vector<HeadShare> shares_;  // by rank
};

}  // namespace zerotrain
