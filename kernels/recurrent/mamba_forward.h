// The fused kernels of Mamba-2 work on a chunk of tokens at a time. With S the state before the
// chunk,
//
//   D[i][j] = the decay from token j to token i, or 0 if j is later or in another sequence
//   O = of_state * Q S + (D * (Q K')) (strength * V) + skip * V      the output
//   S = of_state[last] * S + K' (to_end * strength * V)              the state after the chunk
//
// Only the last line goes from chunk to chunk. The kernels are written as those in delta_forward.h,
// for CPUs and GPUs alike.
#pragma once

#include "kernels/recurrent/chunk.h"

namespace zerotrain::mamba {

template <class Block>
using Chunk = ChunkPlace<Block, MambaScan, kMambaKey, kMambaValue>;
static_assert(kMambaValue == kChunkTokens, "a head's values and its scores share a type of tile");

template <class Block>
struct Shapes {
  using KeyTile = typename Block::template Tile<kChunkTokens, kMambaKey>;
  using KeySums = typename Block::template Sums<kChunkTokens, kMambaKey>;
  using SquareTile = typename Block::template Tile<kChunkTokens, kChunkTokens>;
  using Square = typename Block::template Sums<kChunkTokens, kChunkTokens>;
  using StateTile = typename Block::template Tile<kMambaKey, kMambaValue>;
};

// The factors of a chunk's tokens, for one value head.
template <class Block>
struct Factors {
  // It ends with a sync, which completes the loads of tiles too.
  ZEROTRAIN_DEVICE void load(const Chunk<Block>& chunk) {
    Block::template for_each<kChunkTokens>([&](int i) {
      const bool exists = i < chunk.count;
      const int real = exists ? i : chunk.count - 1;
      const float own_decay = chunk.rule.log_decays[chunk.scalar(real)];
      const float own_strength = chunk.rule.strengths[chunk.scalar(real)];
      first[i] = chunk.first_of(real);
      log_decay[i] = exists ? own_decay : 0;
      strength[i] = exists ? own_strength : 0;
    });
    Block::sync();
    Block::template for_each<kChunkTokens>(
        [&](int i) { summed[i] = summed_log_decay<Block>(log_decay, first[i], i); });
    Block::sync();
    Block::template for_each<kChunkTokens>([&](int i) {
      of_state[i] = Block::exp(first[i] < 0 ? summed[i] : kLogOfNothing);
      to_end[i] = decay(kChunkTokens - 1, i);
    });
    Block::sync();
  }

  // D[i][j]
  ZEROTRAIN_DEVICE float decay(int i, int j) const {
    const float difference = summed[i] - summed[j];
    return Block::exp(((j <= i) & (j >= first[i])) ? difference : kLogOfNothing);
  }

  int first[kChunkTokens];
  float log_decay[kChunkTokens];
  float strength[kChunkTokens];
  float summed[kChunkTokens];
  float of_state[kChunkTokens];  // what is left at a token of the state before the chunk
  float to_end[kChunkTokens];    // what is left of a token at the chunk's end
};

// Carries a slice of the columns of one head's state, or of its gradient, from chunk to chunk.
template <class Block>
class Carry {
 public:
  static constexpr int kSlice = Block::kNarrowTile;
  static constexpr int kSlices = kMambaValue / kSlice;
  using State = typename Block::template Sums<kMambaKey, kSlice>;

  // Stores the state at `kept`, decays it, and adds left' (weight * right).
  template <class Weight>
  ZEROTRAIN_DEVICE void advance(State& state, const Chunk<Block>& chunk, const StridedRows& kept,
                                const StridedRows& left, const StridedRows& right, Weight weight) {
    state.write(state_);
    left_.load(left);
    right_.load(right);
    factors_.load(chunk);

    state_.store(kept);
    typename Block::template Sums<kChunkTokens, kSlice> weighted;
    weighted.for_each(
        [&](int i, int j, float& value) { value = weight(factors_, i) * right_.at(i, j); });
    weighted.write(right_);
    Block::sync();

    scale_rows(state, [&](int /*i*/) { return factors_.of_state[kChunkTokens - 1]; });
    state.add_product(transposed(left_), right_);
    Block::sync();
  }

 private:
  typename Shapes<Block>::KeyTile left_;
  typename Block::template Tile<kChunkTokens, kSlice> right_;
  typename Block::template Tile<kMambaKey, kSlice> state_;
  Factors<Block> factors_;
};

// Writes the state before each chunk.
template <class Block>
class States {
  using Own = Carry<Block>;

 public:
  static int64_t tasks(const MambaScan& op) { return op.value_heads * Own::kSlices; }

  ZEROTRAIN_DEVICE void run(const MambaScan& op, unsigned task) {
    const int head = task / Own::kSlices;
    const int column = task % Own::kSlices * Own::kSlice;
    const auto place = [&](int i, int j) {
      return (head * kMambaKey + i) * kMambaValue + column + j;
    };
    typename Own::State state;
    if (op.first_state != nullptr)
      state.for_each([&](int i, int j, float& value) { value = op.first_state[place(i, j)]; });
    for (int64_t number = 0; number < op.chunks; ++number) {
      const Chunk<Block> chunk(op, number, head);
      carry_.advance(state, chunk, chunk.state(op.states, column), chunk.keys(op.qkv),
                     chunk.values(op.qkv, column), [](const Factors<Block>& factors, int i) {
                       return factors.to_end[i] * factors.strength[i];
                     });
    }
    if (op.last_state != nullptr)
      state.for_each([&](int i, int j, float& value) { op.last_state[place(i, j)] = value; });
  }

 private:
  Own carry_;
};

// Writes one chunk's output for the value heads of one key head, which share Q K'.
template <class Block>
class Outputs {
  using Square = typename Shapes<Block>::Square;

 public:
  static int64_t tasks(const MambaScan& op) { return op.chunks * op.key_heads; }

  ZEROTRAIN_DEVICE void run(const MambaScan& op, unsigned task) {
    const int group = op.value_heads / op.key_heads;
    const Chunk<Block> first(op, task / op.key_heads, task % op.key_heads * group);
    queries_.load(first.queries(op.qkv));
    keys_.load(first.keys(op.qkv));
    for (int member = 0; member < group; ++member)
      write_head(Chunk<Block>(op, task / op.key_heads, first.head + member));
  }

 private:
  ZEROTRAIN_DEVICE void write_head(const Chunk<Block>& chunk) {
    const MambaScan& op = chunk.rule;
    values_.load(chunk.values(op.qkv));
    state_.load(chunk.state(op.states));
    factors_.load(chunk);

    // The heads of a group have the same Q K', but a GPU lacks the registers to keep it.
    Square scores;
    scores.add_product(queries_, transposed(keys_));
    scores.for_each(
        [&](int i, int j, float& value) { value *= factors_.decay(i, j) * factors_.strength[j]; });
    scores.write(scores_);
    Square out;
    out.add_product(queries_, state_);
    const float skip = op.skips[chunk.head];
    out.for_each([&](int i, int j, float& value) {
      value = factors_.of_state[i] * value + skip * values_.at(i, j);
    });
    Block::sync();

    out.add_product(scores_, values_);
    out.write(out_);
    Block::sync();
    out_.store(chunk.rows(op.out));
  }

  typename Shapes<Block>::KeyTile queries_, keys_;
  typename Shapes<Block>::StateTile state_;
  typename Shapes<Block>::SquareTile values_, scores_, out_;
  Factors<Block> factors_;
};

}  // namespace zerotrain::mamba
