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
// forward.h and backward.h hold the kernels, for CPUs and GPUs alike.
#pragma once

#include "kernels/delta/ops.h"
#include "kernels/tile_matmul.h"

namespace zerotrain::delta {

// Where one value head's part of one chunk lies in the arrays.
template <class Block>
struct Chunk {
  template <int Rows, int Columns>
  using Tile = typename Block::template Tile<Rows, Columns>;
  template <int Rows, int Columns>
  using Sums = typename Block::template Sums<Rows, Columns>;

  // The value columns are taken in slices of this size.
  static constexpr int kSlice = Block::kNarrowTile;
  static constexpr int kSlices = kDeltaHead / kSlice;

  ZEROTRAIN_DEVICE Chunk(const DeltaRule& op, int64_t number, int value_head)
      : rule(op),
        head(value_head),
        key_head(head / (op.value_heads / op.key_heads)),
        index(number * op.value_heads + head),
        start(number * kDeltaChunk),
        count(op.tokens - start < kDeltaChunk ? static_cast<int>(op.tokens - start) : kDeltaChunk) {
  }

  // These three take `qkv` or its gradient.
  ZEROTRAIN_DEVICE StridedRows queries(Array qkv) const { return of_qkv(qkv, key_head, 0); }
  ZEROTRAIN_DEVICE StridedRows keys(Array qkv) const {
    return of_qkv(qkv, rule.key_heads + key_head, 0);
  }
  ZEROTRAIN_DEVICE StridedRows values(Array qkv, int column) const {
    return of_qkv(qkv, 2 * rule.key_heads + head, column);
  }

  // In an array that is shaped like the output.
  ZEROTRAIN_DEVICE StridedRows rows(Array array, int column) const {
    return of_heads(array, rule.value_heads, head, column);
  }
  ZEROTRAIN_DEVICE StridedRows square(Array squares) const {
    return {squares, index * kDeltaChunk * kDeltaChunk, kDeltaChunk, kDeltaChunk};
  }
  ZEROTRAIN_DEVICE StridedRows state(Array states, int column) const {
    return {states, index * kDeltaHead * kDeltaHead + column, kDeltaHead, kDeltaHead};
  }
  // In an array that is shaped like `log_decays`.
  ZEROTRAIN_DEVICE int64_t scalar(int token) const {
    return (start + token) * rule.value_heads + head;
  }

  ZEROTRAIN_DEVICE DeltaToken* factors() const { return rule.factors + index * kDeltaChunk; }
  ZEROTRAIN_DEVICE void load_factors(DeltaToken* tokens) const {
    Block::template for_each<kDeltaChunk>([&](int i) { tokens[i] = factors()[i]; });
  }

  // D[i][j], times the scale of key j.
  ZEROTRAIN_DEVICE static float decayed_key(const DeltaToken* tokens, int i, int j) {
    constexpr float kNever = -1e30F;
    const bool reaches = (j <= i) & (j >= tokens[i].first);
    const float log_decay = tokens[i].log_decay - tokens[j].log_decay;
    return Block::exp(reaches ? log_decay : kNever) * tokens[j].key_scale;
  }
  // What multiplies an element of Q K', and one of K K'.
  ZEROTRAIN_DEVICE static float score_factor(const DeltaToken* tokens, int i, int j) {
    return tokens[i].query_scale * decayed_key(tokens, i, j);
  }
  ZEROTRAIN_DEVICE static float overlap_factor(const DeltaToken* tokens, int i, int j) {
    const float of_row = tokens[i].strength * tokens[i].key_scale;
    return (j < i ? of_row : 0) * decayed_key(tokens, i, j);
  }

  const DeltaRule& rule;
  int head;
  int key_head;
  int64_t index;  // among all chunks of all value heads
  int64_t start;  // the first token
  int count;      // the last chunk is filled up with tokens that change nothing

 private:
  ZEROTRAIN_DEVICE StridedRows of_heads(Array array, int heads, int own, int column) const {
    return {array, (start * heads + own) * kDeltaHead + column, heads * kDeltaHead, count};
  }
  ZEROTRAIN_DEVICE StridedRows of_qkv(Array qkv, int own, int column) const {
    return of_heads(qkv, 2 * rule.key_heads + rule.value_heads, own, column);
  }
};

// The tiles of a scan through the chunks, forward or backward.
template <class Block>
struct ScanTiles {
  using Own = Chunk<Block>;
  using Slice = typename Own::template Tile<kDeltaChunk, Own::kSlice>;

  ZEROTRAIN_DEVICE void load(const Own& chunk, const StridedRows& slice) {
    queries.load(chunk.queries(chunk.rule.qkv));
    keys.load(chunk.keys(chunk.rule.qkv));
    inverse.load(chunk.square(chunk.rule.inverses));
    scores.load(chunk.square(chunk.rule.scores));
    in.load(slice);
    chunk.load_factors(tokens);
  }

  typename Own::template Tile<kDeltaChunk, kDeltaHead> queries, keys;
  typename Own::template Tile<kDeltaChunk, kDeltaChunk> inverse, scores;
  typename Own::template Tile<kDeltaHead, Own::kSlice> state;
  Slice in, written, decayed, out;
  DeltaToken tokens[kDeltaChunk];
};

}  // namespace zerotrain::delta
