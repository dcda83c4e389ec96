// The forward kernels of the fused delta rule; delta_chunk.h has the formulas. Each is a struct of
// what a block keeps in shared memory, and `run` does one of its `tasks`.
#pragma once

#include "kernels/recurrent/delta_chunk.h"

namespace zerotrain::delta {

// Computes what does not depend on the state, for one chunk of one value head: the tokens' factors,
// T, and the decayed scores.
template <class Block>
class Preparation {
  using Own = Chunk<Block>;
  using Square = typename Own::template Sums<kChunkTokens, kChunkTokens>;

 public:
  static int64_t tasks(const DeltaRule& op) { return op.chunks * op.value_heads; }

  ZEROTRAIN_DEVICE void run(const DeltaRule& op, unsigned task) {
    const Own chunk(op, task / op.value_heads, task % op.value_heads);
    queries_.load(chunk.queries(op.qkv));
    keys_.load(chunk.keys(op.qkv));
    Block::template for_each<kChunkTokens>([&](int i) { read_token(chunk, i); });
    Block::sync();

    Square overlaps;
    overlaps.add_product(keys_, transposed(keys_));
    find_scales(overlaps);
    Block::template for_each<kChunkTokens>([&](int i) {
      tokens_[i].log_decay = summed_log_decay<Block>(log_decays_, tokens_[i].first, i);
    });
    Block::sync();

    Block::template for_each<kChunkTokens>([&](int i) { chunk.factors()[i] = completed(i); });
    overlaps.for_each([&](int i, int j, float& value) {
      lower_by_column_[j][i] = value * Own::overlap_factor(tokens_, i, j);
    });
    Square scores;
    scores.add_product(queries_, transposed(keys_));
    scores.for_each([&](int i, int j, float& value) { value *= Own::score_factor(tokens_, i, j); });
    scores.write(scores_);
    Block::sync();

    scores_.store(chunk.square(op.scores));
    Block::template for_each<kChunkTokens>([&](int column) { invert(column); });
    Block::sync();
    inverse_.store(chunk.square(op.inverses));
  }

 private:
  ZEROTRAIN_DEVICE void read_token(const Own& chunk, int i) {
    const bool exists = i < chunk.count;
    const int real = exists ? i : chunk.count - 1;
    const float log_decay = chunk.rule.log_decays[chunk.scalar(real)];
    const float logit = chunk.rule.strength_logits[chunk.scalar(real)];
    tokens_[i].first = chunk.first_of(real);
    tokens_[i].strength = exists ? 1 / (1 + Block::exp(-logit)) : 0;
    log_decays_[i] = exists ? log_decay : 0;
  }

  // The squared lengths are the diagonals of K K' and Q Q'.
  ZEROTRAIN_DEVICE void find_scales(Square& overlaps) {
    overlaps.for_each([&](int i, int j, float& value) {
      if (i == j) tokens_[i].key_scale = Block::rsqrt(value + kDeltaLengthEpsilon);
    });
    Square of_queries;
    of_queries.add_product(queries_, transposed(queries_));
    of_queries.for_each([&](int i, int j, float& value) {
      if (i == j) tokens_[i].query_scale = Block::rsqrt((value + kDeltaLengthEpsilon) * kDeltaHead);
    });
  }

  ZEROTRAIN_DEVICE DeltaToken completed(int i) const {
    DeltaToken token = tokens_[i];
    token.of_state = token.first < 0 ? Block::exp(token.log_decay) : 0;
    token.key_at_end = Own::decayed_key(tokens_, kChunkTokens - 1, i);
    return token;
  }

  // Forward substitution in fp32, which stays accurate when keys repeat.
  ZEROTRAIN_DEVICE void invert(int column) {
    float solution[kChunkTokens];
    ZEROTRAIN_UNROLL
    for (int i = 0; i < kChunkTokens; ++i) solution[i] = i == column ? 1 : 0;
    ZEROTRAIN_UNROLL
    for (int j = 0; j < kChunkTokens; ++j) {
      const float known = solution[j];
      // The matrix has zeros down to the diagonal, so starting at a vector's edge changes nothing.
      ZEROTRAIN_UNROLL
      for (int i = j / 8 * 8; i < kChunkTokens; ++i) solution[i] -= lower_by_column_[j][i] * known;
    }
    ZEROTRAIN_UNROLL
    for (int i = 0; i < kChunkTokens; ++i) inverse_.set(i, column, solution[i]);
  }

  typename Own::template Tile<kChunkTokens, kDeltaHead> queries_, keys_;
  typename Own::template Tile<kChunkTokens, kChunkTokens> scores_, inverse_;
  alignas(16) float lower_by_column_[kChunkTokens][kChunkTokens + 4];
  float log_decays_[kChunkTokens];
  DeltaToken tokens_[kChunkTokens];
};

// Carries a slice of one head's state through all chunks, and writes that slice of the output.
template <class Block>
class Scan {
  using Own = Chunk<Block>;
  using State = typename Own::template Sums<kDeltaHead, Own::kSlice>;
  using Slice = typename Own::template Sums<kChunkTokens, Own::kSlice>;

 public:
  static int64_t tasks(const DeltaRule& op) { return op.value_heads * Own::kSlices; }

  ZEROTRAIN_DEVICE void run(const DeltaRule& op, unsigned task) {
    const int head = task / Own::kSlices;
    const int column = task % Own::kSlices * Own::kSlice;
    const auto place = [&](int i, int j) {
      return (head * kDeltaHead + i) * kDeltaHead + column + j;
    };
    State state;
    if (op.first_state != nullptr)
      state.for_each([&](int i, int j, float& value) { value = op.first_state[place(i, j)]; });
    for (int64_t number = 0; number < op.chunks; ++number)
      advance(Own(op, number, head), column, state);
    if (op.last_state != nullptr)
      state.for_each([&](int i, int j, float& value) { op.last_state[place(i, j)] = value; });
  }

 private:
  ZEROTRAIN_DEVICE void advance(const Own& chunk, int column, State& state) {
    const DeltaRule& op = chunk.rule;
    const DeltaToken* tokens = tiles_.tokens;
    const bool saves = op.states.data != nullptr;
    state.write(tiles_.state);
    tiles_.load(chunk, chunk.values(op.qkv, column));
    Block::sync();

    if (saves) tiles_.state.store(chunk.state(op.states, column));
    Slice residuals;
    residuals.add_product(tiles_.keys, tiles_.state);
    Slice out;
    out.add_product(tiles_.queries, tiles_.state);
    scale_rows(out, [&](int i) { return tokens[i].of_state * tokens[i].query_scale; });
    residuals.for_each([&](int i, int j, float& value) {
      const float known = tokens[i].of_state * tokens[i].key_scale * value;
      value = tokens[i].strength * (tiles_.in.at(i, j) - known);
    });
    residuals.write(tiles_.in);
    Block::sync();

    Slice written;
    written.add_product(tiles_.inverse, tiles_.in);
    written.write(tiles_.written);
    scale_rows(written, [&](int i) { return tokens[i].key_at_end; });
    written.write(tiles_.decayed);
    Block::sync();

    if (saves) tiles_.written.store(chunk.rows(op.written, column));
    out.add_product(tiles_.scores, tiles_.written);
    scale_rows(state, [&](int /*i*/) { return tokens[kChunkTokens - 1].of_state; });
    state.add_product(transposed(tiles_.keys), tiles_.decayed);
    out.write(tiles_.out);
    Block::sync();
    tiles_.out.store(chunk.rows(op.out, column));
  }

  ScanTiles<Block> tiles_;
};

}  // namespace zerotrain::delta
