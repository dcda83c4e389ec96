// The backward kernels of Mamba-2; mamba_forward.h has the formulas. They run after `States`, since
// computing the states again is cheaper than keeping them.
#pragma once

#include "kernels/recurrent/mamba_forward.h"

namespace zerotrain::mamba {

// Writes the gradient of the state after each chunk.
template <class Block>
class StateGradients {
  using Own = Carry<Block>;

 public:
  static int64_t tasks(const MambaScanBackward& op) { return States<Block>::tasks(op.forward); }

  ZEROTRAIN_DEVICE void run(const MambaScanBackward& op, unsigned task) {
    const MambaScan& rule = op.forward;
    const int column = task % Own::kSlices * Own::kSlice;
    typename Own::State d_state;
    for (int64_t number = rule.chunks - 1; number >= 0; --number) {
      const Chunk<Block> chunk(rule, number, task / Own::kSlices);
      carry_.advance(d_state, chunk, chunk.state(op.d_states, column), chunk.queries(rule.qkv),
                     chunk.rows(rule.out, column),
                     [](const Factors<Block>& factors, int i) { return factors.of_state[i]; });
    }
  }

 private:
  Own carry_;
};

// Writes all gradients of one chunk, for the value heads of one key head. It takes all of a GPU
// thread's registers, so it computes Q K' and the decays again where it could have kept them.
template <class Block>
class Gradients {
  using Square = typename Shapes<Block>::Square;
  using KeySums = typename Shapes<Block>::KeySums;
  using SquareTile = typename Shapes<Block>::SquareTile;

  // The gradients that the value heads add to.
  struct Totals {
    KeySums queries, keys;
  };

 public:
  static int64_t tasks(const MambaScanBackward& op) { return Outputs<Block>::tasks(op.forward); }

  ZEROTRAIN_DEVICE void run(const MambaScanBackward& op, unsigned task) {
    const MambaScan& rule = op.forward;
    const int group = rule.value_heads / rule.key_heads;
    const Chunk<Block> first(rule, task / rule.key_heads, task % rule.key_heads * group);
    queries_.load(first.queries(rule.qkv));
    keys_.load(first.keys(rule.qkv));

    Totals d;
    int member = 0;
    do {
      const Chunk<Block> chunk(rule, task / rule.key_heads, first.head + member);
      values_.load(chunk.values(rule.qkv));
      d_out_.load(chunk.rows(rule.out));
      state_.load(chunk.state(rule.states));
      d_state_.load(chunk.state(op.d_states));
      factors_.load(chunk);
      Square d_written;  // of strength * V
      const float through_state = add_terms_of_states(d, d_written);
      add_terms_within_chunk(d, d_written);
      write_values(op, chunk, d_written);
      write_scalars(op, chunk, through_state);
    } while (++member < group);

    d.queries.write(queries_);
    d.keys.write(keys_);
    Block::sync();
    queries_.store(first.queries(op.d_qkv));
    keys_.store(first.keys(op.d_qkv));
  }

 private:
  // Returns the gradient of the chunk's whole log decay through the state that was there before.
  ZEROTRAIN_DEVICE float add_terms_of_states(Totals& d, Square& d_written) {
    const float d_decay = Block::sum(state_.partial_dot(d_state_));
    KeySums of_queries;
    of_queries.add_product(d_out_, transposed(state_));
    scale_rows(of_queries, [&](int i) { return factors_.of_state[i]; });
    of_queries.dot_rows(queries_, from_state_);
    d.queries.add(of_queries);

    KeySums of_keys;
    of_keys.add_product(values_, transposed(d_state_));
    scale_rows(of_keys, [&](int i) { return factors_.to_end[i] * factors_.strength[i]; });
    d.keys.add(of_keys);

    d_written.add_product(keys_, d_state_);
    scale_rows(d_written, [&](int i) { return factors_.to_end[i]; });
    d_written.dot_rows(values_, into_state_);
    Block::sync();
    return d_decay * factors_.of_state[kChunkTokens - 1];
  }

  // A decay's gradient is the difference of two sums over the scores. Both take the scores as they
  // were rounded, so that what should cancel does.
  ZEROTRAIN_DEVICE void add_terms_within_chunk(Totals& d, Square& d_written) {
    Square scores;
    scores.add_product(queries_, transposed(keys_));
    const auto decay = [&](int i, int j, float& value) { value *= factors_.decay(i, j); };
    scores.for_each(decay);
    scores.write(later_.scores);
    Block::sync();

    Square d_scores;
    d_scores.add_product(d_out_, transposed(values_));
    d_scores.for_each([&](int /*i*/, int j, float& value) { value *= factors_.strength[j]; });
    d_scores.dot_rows(later_.scores, from_tokens_);
    d_scores.for_each(decay);
    d_scores.write(later_.gradient);
    Block::sync();
    d.queries.add_product(later_.gradient, keys_);
    d.keys.add_product(transposed(later_.gradient), queries_);
    Block::sync();
    d_written.add_product(transposed(later_.scores), d_out_);
    d_written.dot_rows(values_, d_strengths_);
  }

  ZEROTRAIN_DEVICE void write_values(const MambaScanBackward& op, const Chunk<Block>& chunk,
                                     Square& d_written) {
    const float d_skip = Block::sum(values_.partial_dot(d_out_));
    const float skip = op.forward.skips[chunk.head];
    d_written.for_each([&](int i, int j, float& value) {
      value = factors_.strength[i] * value + skip * d_out_.at(i, j);
    });
    d_written.write(later_.gradient);
    Block::sync();
    later_.gradient.store(chunk.values(op.d_qkv));
    Block::template for_each<1>([&](int /*i*/) { op.d_skips[chunk.index] = d_skip; });
  }

  // Raising a token's summed log decay strengthens what it reads, and weakens what it writes. The
  // last token's also scales the state after the chunk.
  ZEROTRAIN_DEVICE void write_scalars(const MambaScanBackward& op, const Chunk<Block>& chunk,
                                      float through_state) {
    Block::template for_each<kChunkTokens>([&](int i) {
      d_summed_[i] = from_state_[i] + from_tokens_[i] - factors_.strength[i] * d_strengths_[i];
      d_last_terms_[i] = factors_.strength[i] * into_state_[i];
    });
    Block::sync();
    Block::template for_each<kChunkTokens>([&](int token) {
      const float d_log_decay = log_decay_gradient<Block>(
          token, [&](int i) { return factors_.first[i]; }, d_summed_, d_last_terms_, through_state);
      if (token >= chunk.count) return;
      op.d_log_decays[chunk.scalar(token)] = d_log_decay;
      op.d_strengths[chunk.scalar(token)] = d_strengths_[token];
    });
    Block::sync();
  }

  struct LaterTiles {
    SquareTile scores;
    SquareTile gradient;  // of Q K', and then of the values
  };

  typename Shapes<Block>::KeyTile queries_, keys_;
  SquareTile values_, d_out_;
  // These take turns, so that a block fits the 99 KiB of capability 8.6.
  union {
    typename Shapes<Block>::StateTile state_;
    LaterTiles later_;
  };
  typename Shapes<Block>::StateTile d_state_;
  Factors<Block> factors_;
  typename KeySums::RowSums from_state_;
  typename Square::RowSums from_tokens_, into_state_, d_strengths_;
  float d_summed_[kChunkTokens];
  float d_last_terms_[kChunkTokens];
};

}  // namespace zerotrain::mamba
