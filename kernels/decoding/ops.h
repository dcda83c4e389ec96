// The fused operations that generation adds to those of training.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// The KV cache is handed out in pages of this many tokens.
constexpr int64_t kPageTokens = 16;
// Only the reference implementation takes wider heads.
constexpr int64_t kWidestPagedHead = 512;

// Attention of each token's queries over the cached keys and values of its sequence, up to its own.
struct PagedAttention {
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  AttentionScores scores;
  SpacedHeads queries;
  Array sinks;  // [heads]; may be absent
  Array cache;  // [cache_rows, 2 * kv_heads, head_size]: a token's keys, and then its values
  int64_t cache_rows = 0;
  const int64_t* positions = nullptr;
  // The sequences' page numbers lie end to end in `pages`. A token's start at `first_pages[token]`.
  const int64_t* first_pages = nullptr;
  const int64_t* pages = nullptr;
  int64_t page_count = 0;
  Array out;  // [tokens, heads, head_size]

  // A GPU divides each token's keys among this many warps, and then joins their results.
  int64_t splits = 1;
  Array split_outs;                     // fp32 [tokens, heads, splits, head_size]
  float* split_log_sum_exps = nullptr;  // [tokens, heads, splits]
};

// A rule of recurrent/recurrence.h for the next token of each of several sequences.
struct RecurrentStep {
  int64_t sequences = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  Array qkv;
  const float* log_decays = nullptr;  // [sequences, value_heads]
  const float* strengths = nullptr;
  const int64_t* slots = nullptr;  // where each sequence's state lies
  int64_t slot_count = 0;
  Array states;  // fp32 [slot_count, value_heads, key_size, value_size]
  Array out;
  const float* skips = nullptr;  // with these the rule is Mamba-2's, and otherwise the delta rule
};

// Draws a token from each row of scores. A token's weight is exp((score - best) / temperature). The
// tokens race: each takes an exponentially distributed time, divided by its weight, and the first
// of those that the filters leave wins. So no row is sorted, and rounding can change only a close
// race.
struct SampleTokens {
  int64_t rows = 0;
  int64_t columns = 0;
  Array scores;                   // in fp32
  const float* floors = nullptr;  // top-k: each row's least score that counts; may be null
  float temperature = 1;
  float top_p =
      1;  // the likelier tokens must have less than this share of the weight from the floor up
  float min_p = 0;  // the least weight
  const int64_t* keys = nullptr;
  int64_t* tokens = nullptr;  // 0 for a row that has no weights, because of a NaN
};

// A token's time is -log(1 - u). Here u = (bits / 2 + 1/2) * kUniformStep, but at most
// kMostUniform, and the bits are scramble(scramble(token ^ the key's low half) ^ its high half).
constexpr float kUniformStep = 0x1p-31F;
constexpr float kMostUniform = 1 - 0x1p-24F;

}  // namespace zerotrain
