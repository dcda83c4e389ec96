// The fused delta rule works on a chunk of tokens at a time. With S the state before the chunk, and
// the rows of Q and K scaled to their lengths,
//
//   D[i][j] = the decay from token j to token i, or 0 if j is later or in another sequence
//   T = the inverse of I + strength * D * (K K'), of which only the part below the diagonal counts
//   U = T (strength * (V - of_state * K S))        what each token writes
//   O = of_state * Q S + (D * (Q K')) U            the output
//   S = of_state[last] * S + K' (at_end * U)       the state after the chunk
//
// Only the last three lines depend on the chunk before, and their columns are independent. Q and K
// are multiplied as they are, and their scales are applied to the fp32 sums.
//
// delta_forward.h and delta_backward.h hold the kernels, for CPUs and GPUs alike.
#pragma once

#include "kernels/recurrent/chunk.h"

namespace zerotrain::delta {

template <class Block>
struct Chunk : ChunkPlace<Block, DeltaRule, kDeltaHead, kDeltaHead> {
  using Chunk::ChunkPlace::ChunkPlace;

  template <int Rows, int Columns>
  using Tile = typename Block::template Tile<Rows, Columns>;
  template <int Rows, int Columns>
  using Sums = typename Block::template Sums<Rows, Columns>;

  // The value columns are taken in slices of this size.
  static constexpr int kSlice = Block::kNarrowTile;
  static constexpr int kSlices = kDeltaHead / kSlice;

  ZEROTRAIN_DEVICE StridedRows square(Array squares) const {
    return {squares, this->index * kChunkTokens * kChunkTokens, kChunkTokens, kChunkTokens};
  }

  ZEROTRAIN_DEVICE DeltaToken* factors() const {
    return this->rule.factors + this->index * kChunkTokens;
  }
  ZEROTRAIN_DEVICE void load_factors(DeltaToken* tokens) const {
    Block::template for_each<kChunkTokens>([&](int i) { tokens[i] = factors()[i]; });
  }

  // D[i][j], times the scale of key j.
  ZEROTRAIN_DEVICE static float decayed_key(const DeltaToken* tokens, int i, int j) {
    const bool reaches = (j <= i) & (j >= tokens[i].first);
    const float log_decay = tokens[i].log_decay - tokens[j].log_decay;
    return Block::exp(reaches ? log_decay : kLogOfNothing) * tokens[j].key_scale;
  }
  // What multiplies an element of Q K', and one of K K'.
  ZEROTRAIN_DEVICE static float score_factor(const DeltaToken* tokens, int i, int j) {
    return tokens[i].query_scale * decayed_key(tokens, i, j);
  }
  ZEROTRAIN_DEVICE static float overlap_factor(const DeltaToken* tokens, int i, int j) {
    const float of_row = tokens[i].strength * tokens[i].key_scale;
    return (j < i ? of_row : 0) * decayed_key(tokens, i, j);
  }
};

// The tiles of a scan through the chunks, forward or backward.
template <class Block>
struct ScanTiles {
  using Own = Chunk<Block>;
  using Slice = typename Own::template Tile<kChunkTokens, Own::kSlice>;

  ZEROTRAIN_DEVICE void load(const Own& chunk, const StridedRows& slice) {
    queries.load(chunk.queries(chunk.rule.qkv));
    keys.load(chunk.keys(chunk.rule.qkv));
    inverse.load(chunk.square(chunk.rule.inverses));
    scores.load(chunk.square(chunk.rule.scores));
    in.load(slice);
    chunk.load_factors(tokens);
  }

  typename Own::template Tile<kChunkTokens, kDeltaHead> queries, keys;
  typename Own::template Tile<kChunkTokens, kChunkTokens> inverse, scores;
  typename Own::template Tile<kDeltaHead, Own::kSlice> state;
  Slice in, written, decayed, out;
  DeltaToken tokens[kChunkTokens];
};

}  // namespace zerotrain::delta
