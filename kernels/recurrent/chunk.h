// What the fused kernels of both rules share. All of it is a template on the `Block`, so that each
// instruction set gets code of its own.
#pragma once

#include "kernels/recurrent/ops.h"
#include "kernels/tile_matmul.h"

namespace zerotrain {

// Where one value head's part of one chunk of tokens lies in an operation's arrays.
template <class Block, class Op, int KeySize, int ValueSize>
struct ChunkPlace {
  ZEROTRAIN_DEVICE ChunkPlace(const Op& op, int64_t number, int value_head)
      : rule(op),
        head(value_head),
        key_head(head / (op.value_heads / op.key_heads)),
        index(number * op.value_heads + head),
        start(number * kChunkTokens),
        count(op.tokens - start < kChunkTokens ? static_cast<int>(op.tokens - start)
                                               : kChunkTokens) {}

  // These three take `qkv` or its gradient.
  ZEROTRAIN_DEVICE StridedRows queries(Array qkv) const { return of_qkv(qkv, key_head * KeySize); }
  ZEROTRAIN_DEVICE StridedRows keys(Array qkv) const {
    return of_qkv(qkv, (rule.key_heads + key_head) * KeySize);
  }
  ZEROTRAIN_DEVICE StridedRows values(Array qkv, int column = 0) const {
    return of_qkv(qkv, 2 * rule.key_heads * KeySize + head * ValueSize + column);
  }

  // In an array that is shaped like the output.
  ZEROTRAIN_DEVICE StridedRows rows(Array array, int column = 0) const {
    return of_tokens(array, rule.value_heads * ValueSize, head * ValueSize + column);
  }
  ZEROTRAIN_DEVICE StridedRows state(Array states, int column = 0) const {
    return {states, index * KeySize * ValueSize + column, ValueSize, KeySize};
  }
  // In an array that is shaped like `log_decays`.
  ZEROTRAIN_DEVICE int64_t scalar(int token) const {
    return (start + token) * rule.value_heads + head;
  }

  // The first token of a token's sequence, or -1 if that began in an earlier chunk.
  ZEROTRAIN_DEVICE int first_of(int token) const {
    const int64_t position = rule.positions[start + token];
    return position > token ? -1 : token - static_cast<int>(position);
  }

  const Op& rule;
  int head;
  int key_head;
  int64_t index;  // among all chunks of all value heads
  int64_t start;  // the first token
  int count;      // the last chunk is filled up with tokens that change nothing

 private:
  ZEROTRAIN_DEVICE StridedRows of_tokens(Array array, int width, int column) const {
    return {array, start * width + column, width, count};
  }
  ZEROTRAIN_DEVICE StridedRows of_qkv(Array qkv, int column) const {
    return of_tokens(qkv, 2 * rule.key_heads * KeySize + rule.value_heads * ValueSize, column);
  }
};

// The sum of the log decays of a chunk's tokens after `first`, up to `last`. A sequence's first
// decay has nothing to act on, and would only cost precision.
template <class Block>
ZEROTRAIN_DEVICE float summed_log_decay(const float* log_decays, int first, int last) {
  float sum = 0;
  ZEROTRAIN_UNROLL
  for (int j = 0; j < kChunkTokens; ++j) {
    const float term = log_decays[j];
    sum += ((j > first) & (j <= last)) ? term : 0;
  }
  return sum;
}

// The gradient of one token's log decay, from those of the tokens' summed log decays. The last
// token's has further terms, and `through_state`. first_of(i) is the first token of i's sequence.
template <class Block, class FirstOf>
ZEROTRAIN_DEVICE float log_decay_gradient(int token, FirstOf first_of, const float* d_summed,
                                          const float* d_last_terms, float through_state) {
  const int first = first_of(token);
  float own = 0;
  float of_last = through_state;
  ZEROTRAIN_UNROLL
  for (int i = 0; i < kChunkTokens; ++i) {
    const float term = d_summed[i];
    own += ((i >= token) & (first_of(i) == first)) ? term : 0;
    of_last += d_last_terms[i];
  }
  own += first_of(kChunkTokens - 1) == first ? of_last : 0;
  return token > first ? own : 0;
}

// The log of a decay that leaves nothing.
constexpr float kLogOfNothing = -1e30F;

}  // namespace zerotrain
