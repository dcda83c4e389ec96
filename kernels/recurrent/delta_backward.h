// The backward kernels of the fused delta rule, in the form of those in delta_forward.h. X is the
// gradient of T's right operand: T' times the gradient of U.
#pragma once

#include "kernels/recurrent/delta_chunk.h"

namespace zerotrain::delta {

// Carries a slice of the gradient of one head's state back through all chunks. It writes that
// gradient after each chunk, X, and the gradient of the values.
template <class Block>
class BackwardScan {
  using Own = Chunk<Block>;
  using State = typename Own::template Sums<kDeltaHead, Own::kSlice>;
  using Slice = typename Own::template Sums<kChunkTokens, Own::kSlice>;

 public:
  static int64_t tasks(const DeltaRuleBackward& op) {
    return op.forward.value_heads * Own::kSlices;
  }

  ZEROTRAIN_DEVICE void run(const DeltaRuleBackward& op, unsigned task) {
    State d_state;
    for (int64_t number = op.forward.chunks - 1; number >= 0; --number) {
      retreat(op, Own(op.forward, number, task / Own::kSlices), task % Own::kSlices * Own::kSlice,
              d_state);
    }
  }

 private:
  ZEROTRAIN_DEVICE void retreat(const DeltaRuleBackward& op, const Own& chunk, int column,
                                State& d_state) {
    const DeltaToken* tokens = tiles_.tokens;
    d_state.write(tiles_.state);
    tiles_.load(chunk, chunk.rows(op.forward.out, column));
    Block::sync();

    tiles_.state.store(chunk.state(op.d_states, column));
    Slice d_written;
    d_written.add_product(tiles_.keys, tiles_.state);
    scale_rows(d_written, [&](int i) { return tokens[i].key_at_end; });
    d_written.add_product(transposed(tiles_.scores), tiles_.in);
    d_written.write(tiles_.written);
    Block::sync();

    Slice x;
    x.add_product(transposed(tiles_.inverse), tiles_.written);
    Slice d_queried;
    d_queried.for_each([&](int i, int j, float& value) {
      value = tokens[i].of_state * tokens[i].query_scale * tiles_.in.at(i, j);
    });
    d_queried.write(tiles_.in);
    x.write(tiles_.out);
    scale_rows(x, [&](int i) { return tokens[i].strength; });
    x.write(d_values_);
    scale_rows(x, [&](int i) { return -tokens[i].of_state * tokens[i].key_scale; });
    x.write(tiles_.decayed);
    Block::sync();

    tiles_.out.store(chunk.rows(op.d_residuals, column));
    d_values_.store(chunk.values(op.d_qkv, column));
    scale_rows(d_state, [&](int /*i*/) { return tokens[kChunkTokens - 1].of_state; });
    d_state.add_product(transposed(tiles_.queries), tiles_.in);
    d_state.add_product(transposed(tiles_.keys), tiles_.decayed);
    Block::sync();
  }

  ScanTiles<Block> tiles_;
  typename ScanTiles<Block>::Slice d_values_;
};

// The gradients of one chunk's queries, keys, decays and strengths, for one key head. A key has
// two gradients: as it reads the state, and as it writes to it.
template <class Block>
class Gradients {
  using Own = Chunk<Block>;
  using Head = typename Own::template Sums<kChunkTokens, kDeltaHead>;
  using HeadTile = typename Own::template Tile<kChunkTokens, kDeltaHead>;
  using Square = typename Own::template Sums<kChunkTokens, kChunkTokens>;

  struct HeadGradients {
    Head queries, reading_keys, writing_keys;
  };

 public:
  static int64_t tasks(const DeltaRuleBackward& op) {
    return op.forward.chunks * op.forward.key_heads;
  }

  ZEROTRAIN_DEVICE void run(const DeltaRuleBackward& op, unsigned task) {
    const DeltaRule& rule = op.forward;
    const int group = rule.value_heads / rule.key_heads;
    for (int member = 0; member < group; ++member) {
      const Own chunk(rule, task / rule.key_heads, task % rule.key_heads * group + member);
      if (member == 0) {
        queries_.load(chunk.queries(rule.qkv));
        keys_.load(chunk.keys(rule.qkv));
      }
      HeadGradients d;
      const float through_state = sum_over_slices(op, chunk, d);
      load_earlier_sums(op, chunk, member > 0);
      add_terms_within_chunk(d);
      write_decays(op, chunk, through_state);
      add_to_earlier_sums(op, chunk, d);
    }
  }

 private:
  // Computes all that is a sum over the value columns. Returns the gradient of the chunk's whole
  // log decay through the state that was there before.
  ZEROTRAIN_DEVICE float sum_over_slices(const DeltaRuleBackward& op, const Own& chunk,
                                         HeadGradients& d) {
    Square d_scores;
    Square d_overlaps;
    float d_decay = 0;
    for (int column = 0; column < kDeltaHead; column += Own::kSlice) {
      slice_.d_out.load(chunk.rows(op.forward.out, column));
      slice_.x.load(chunk.rows(op.d_residuals, column));
      slice_.written.load(chunk.rows(op.forward.written, column));
      slice_.state.load(chunk.state(op.forward.states, column));
      slice_.d_state.load(chunk.state(op.d_states, column));
      if (column == 0) chunk.load_factors(tokens_);
      Block::sync();
      d.queries.add_product(slice_.d_out, transposed(slice_.state));
      d.reading_keys.add_product(slice_.x, transposed(slice_.state));
      d.writing_keys.add_product(slice_.written, transposed(slice_.d_state));
      d_scores.add_product(slice_.d_out, transposed(slice_.written));
      d_overlaps.add_product(slice_.x, transposed(slice_.written));
      d_decay += slice_.state.partial_dot(slice_.d_state);
      Block::sync();
    }
    const DeltaToken* tokens = tokens_;
    scale_rows(d.queries, [&](int i) { return tokens[i].of_state * tokens[i].query_scale; });
    scale_rows(d.reading_keys, [&](int i) {
      return -tokens[i].strength * tokens[i].of_state * tokens[i].key_scale;
    });
    scale_rows(d.writing_keys, [&](int i) { return tokens[i].key_at_end; });
    d.writing_keys.dot_rows(keys_, into_state_);

    // The diagonal of X U' is the gradient of the log of each strength.
    d_overlaps.for_each([&](int i, int j, float& value) {
      if (i == j) d_log_strengths_[i] = value;
    });
    d_overlaps.for_each(
        [&](int i, int j, float& value) { value *= -Own::overlap_factor(tokens, i, j); });
    d_scores.for_each(
        [&](int i, int j, float& value) { value *= Own::score_factor(tokens, i, j); });
    d_overlaps.write(d_overlaps_);
    d_scores.write(d_scores_);
    d_decay = Block::sum(d_decay) * tokens[kChunkTokens - 1].of_state;
    Block::sync();
    return d_decay;
  }

  // The value heads of a key head add to its gradients one after another.
  ZEROTRAIN_DEVICE void load_earlier_sums(const DeltaRuleBackward& op, const Own& chunk,
                                          bool has_any) {
    const auto load = [&](HeadTile& tile, StridedRows rows) {
      rows.count = has_any ? rows.count : 0;
      tile.load(rows);
    };
    load(totals_.d_queries, chunk.queries(op.d_qkv));
    load(totals_.d_keys, chunk.keys(op.d_qkv));
  }

  ZEROTRAIN_DEVICE void add_terms_within_chunk(HeadGradients& d) {
    d.queries.add_product(d_scores_, keys_);
    d.reading_keys.add_product(d_overlaps_, keys_);
    d.writing_keys.add_product(transposed(d_overlaps_), keys_);
    d.writing_keys.add_product(transposed(d_scores_), queries_);
    d.queries.dot_rows(queries_, along_queries_);
    d.reading_keys.dot_rows(keys_, along_reading_keys_);
    d.writing_keys.dot_rows(keys_, along_writing_keys_);
    Block::sync();
  }

  // Raising a token's summed log decay is the same as lengthening its query and its reading key,
  // and shortening its writing key. The last token's also scales the state after the chunk.
  ZEROTRAIN_DEVICE void write_decays(const DeltaRuleBackward& op, const Own& chunk,
                                     float through_state) {
    Block::template for_each<kChunkTokens>([&](int i) {
      d_summed_decays_[i] = along_queries_[i] + along_reading_keys_[i] - along_writing_keys_[i];
      d_last_decay_terms_[i] = into_state_[i];
    });
    Block::sync();
    Block::template for_each<kChunkTokens>([&](int token) {
      const float d_log_decay = log_decay_gradient<Block>(
          token, [&](int i) { return tokens_[i].first; }, d_summed_decays_, d_last_decay_terms_,
          through_state);
      if (token >= chunk.count) return;
      op.d_log_decays[chunk.scalar(token)] = d_log_decay;
      op.d_strength_logits[chunk.scalar(token)] =
          d_log_strengths_[token] * (1 - tokens_[token].strength);
    });
  }

  // Scaling a row to its length removes the part of its gradient that lies along it.
  ZEROTRAIN_DEVICE void add_to_earlier_sums(const DeltaRuleBackward& op, const Own& chunk,
                                            HeadGradients& d) {
    d.queries.for_each([&](int i, int j, float& value) {
      const float scale = tokens_[i].query_scale;
      const float along = along_queries_[i] * scale * scale * kDeltaHead;
      value += totals_.d_queries.at(i, j) - along * queries_.at(i, j);
    });
    d.reading_keys.add(d.writing_keys);
    d.reading_keys.for_each([&](int i, int j, float& value) {
      const float scale = tokens_[i].key_scale;
      const float along = (along_reading_keys_[i] + along_writing_keys_[i]) * scale * scale;
      value += totals_.d_keys.at(i, j) - along * keys_.at(i, j);
    });
    d.queries.write(totals_.d_queries);
    d.reading_keys.write(totals_.d_keys);
    Block::sync();
    totals_.d_queries.store(chunk.queries(op.d_qkv));
    totals_.d_keys.store(chunk.keys(op.d_qkv));
    Block::sync();
  }

  struct SliceTiles {
    typename Own::template Tile<kChunkTokens, Own::kSlice> d_out, x, written;
    typename Own::template Tile<kDeltaHead, Own::kSlice> state, d_state;
  };
  struct TotalTiles {
    HeadTile d_queries, d_keys;
  };

  HeadTile queries_, keys_;
  // These take turns, so that a block fits the 99 KiB of capability 8.6.
  union {
    SliceTiles slice_;
    TotalTiles totals_;
  };
  typename Own::template Tile<kChunkTokens, kChunkTokens> d_scores_, d_overlaps_;
  typename Head::RowSums into_state_, along_queries_, along_reading_keys_, along_writing_keys_;
  float d_log_strengths_[kChunkTokens];
  float d_summed_decays_[kChunkTokens];
  float d_last_decay_terms_[kChunkTokens];
  DeltaToken tokens_[kChunkTokens];
};

}  // namespace zerotrain::delta
