// CUDA kernels for attention over a paged KV cache. They are bound by the memory's bandwidth, so
// they use no tensor cores.
#pragma once

#include <cfloat>

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/specialization.cuh"
#include "kernels/decoding/ops.h"
#include "kernels/device_code.h"

namespace zerotrain::cuda {

template <class Visitor>
__host__ __device__ void describe(PagedAttention& op, Visitor& visit) {
  visit.size(op.head_size);
  visit.size(op.queries.token_stride);
  visit.activations(op.queries.array);
  visit.activations(op.cache);
  visit.other(op.split_outs);
}

using SplitWarp = Team<kWarp>;

// How many warps the query heads of one key-value head need.
__host__ __device__ inline int warps_for_heads(const PagedAttention& op, int heads_of_a_warp) {
  return (static_cast<int>(op.heads) / static_cast<int>(op.kv_heads) + heads_of_a_warp - 1) /
         heads_of_a_warp;
}

// A warp's work: one split of a token's keys, for up to `Heads` query heads that share them. A team
// of threads spans a head of up to `Size` elements, and the warp's teams take turns at the keys.
template <int Size, int Heads>
class AttentionSplit {
  using KeyTeam = Team<(Size / kChunk < kWarp ? Size / kChunk : kWarp)>;
  static constexpr int kTeams = kWarp / KeyTeam::kSize;
  static constexpr int kChunks = Size / KeyTeam::kSpan;  // of a head, in each thread
  // Loading several keys at once hides the memory's latency.
  static constexpr int kKeys = Size > 256 ? 1 : 2;

 public:
  // Neighbouring warps have neighbouring key-value heads, and so read neighbouring memory.
  __device__ AttentionSplit(const PagedAttention& op, unsigned item) : op_(op) {
    const auto take = [&](int64_t count) {
      const unsigned own = item % static_cast<unsigned>(count);
      item /= static_cast<unsigned>(count);
      return static_cast<int>(own);
    };
    const int sharing = static_cast<int>(op.heads) / static_cast<int>(op.kv_heads);
    const int first_in_group = take(warps_for_heads(op, Heads)) * Heads;
    kv_head_ = take(op.kv_heads);
    split_ = take(op.splits);
    token_ = static_cast<int>(item);
    first_head_ = kv_head_ * sharing + first_in_group;
    heads_ = sharing - first_in_group < Heads ? sharing - first_in_group : Heads;
  }

  __device__ void run() {
    ZEROTRAIN_UNROLL
    for (int h = 0; h < Heads; ++h) {
      const int head = first_head_ + (h < heads_ ? h : 0);
      const Array query =
          advance(op_.queries.array, token_ * op_.queries.token_stride + head * op_.head_size);
      ZEROTRAIN_UNROLL
      for (int c = 0; c < kChunks; ++c) {
        queries_[h][c] = chunk_of(query, c) * (is_in_head(c) ? op_.scores.scale : 0);
        sums_[h][c] = {};
      }
      most_[h] = -FLT_MAX;  // finite, so that a team without keys contributes 0 and not NaN
      totals_[h] = 0;
    }
    const auto after = static_cast<int>(op_.positions[token_]) + 1;
    const int seen = after < op_.scores.window ? after : static_cast<int>(op_.scores.window);
    const int each = (seen + static_cast<int>(op_.splits) - 1) / static_cast<int>(op_.splits);
    const int begin = after - seen + split_ * each;
    const int end = begin + each < after ? begin + each : after;
    const int64_t* pages = op_.pages + op_.first_pages[token_];
    for (int key = begin; key < end; key += kTeams * kKeys) add_keys(pages, key, end);
    ZEROTRAIN_UNROLL
    for (int h = 0; h < Heads; ++h) write(h);
  }

 private:
  __device__ static int64_t column_of(int c) { return KeyTeam::offset() + c * KeyTeam::kSpan; }
  __device__ bool is_in_head(int c) const { return column_of(c) < op_.head_size; }

  // A thread that lies past the head reads the head's start, so that no load follows a branch.
  __device__ Chunk chunk_of(Array head, int c) const {
    return load(head, is_in_head(c) ? column_of(c) : 0, op_.head_size);
  }

  __device__ void add_keys(const int64_t* pages, int first, int end) {
    const int team = static_cast<int>(threadIdx.x % kWarp / KeyTeam::kSize);
    Chunk keys[kKeys][kChunks];
    Chunk values[kKeys][kChunks];
    ZEROTRAIN_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const int wanted = first + i * kTeams + team;
      const auto key = static_cast<unsigned>(wanted < end ? wanted : first);
      const int64_t row = pages[key / kPageTokens] * kPageTokens + key % kPageTokens;
      const Array of_key = advance(op_.cache, (2 * row * op_.kv_heads + kv_head_) * op_.head_size);
      ZEROTRAIN_UNROLL
      for (int c = 0; c < kChunks; ++c) {
        keys[i][c] = chunk_of(of_key, c);
        values[i][c] = chunk_of(advance(of_key, op_.kv_heads * op_.head_size), c);
      }
    }
    float scores[Heads][kKeys];
    ZEROTRAIN_UNROLL
    for (int n = 0; n < Heads * kKeys; ++n) {
      float dot = 0;
      ZEROTRAIN_UNROLL
      for (int c = 0; c < kChunks; ++c) {
        for (int k = 0; k < kChunk; ++k) dot += queries_[n / kKeys][c][k] * keys[n % kKeys][c][k];
      }
      scores[n / kKeys][n % kKeys] = KeyTeam::sum(dot);
    }
    if (const float cap = op_.scores.softcap; cap > 0) {
      ZEROTRAIN_UNROLL
      for (int n = 0; n < Heads * kKeys; ++n)
        scores[n / kKeys][n % kKeys] = cap * tanhf(__fdividef(scores[n / kKeys][n % kKeys], cap));
    }
    ZEROTRAIN_UNROLL
    for (int h = 0; h < Heads; ++h) {
      const float before = most_[h];
      for (int i = 0; i < kKeys; ++i) {
        if (first + i * kTeams + team >= end) scores[h][i] = -INFINITY;
        most_[h] = fmaxf(most_[h], scores[h][i]);
      }
      rescale(h, fast_exp(before - most_[h]));
      ZEROTRAIN_UNROLL
      for (int i = 0; i < kKeys; ++i) {
        const float weight = fast_exp(scores[h][i] - most_[h]);
        totals_[h] += weight;
        for (int c = 0; c < kChunks; ++c) sums_[h][c] = sums_[h][c] + values[i][c] * weight;
      }
    }
  }

  __device__ void rescale(int h, float factor) {
    totals_[h] *= factor;
    for (int c = 0; c < kChunks; ++c) sums_[h][c] = sums_[h][c] * factor;
  }

  __device__ static float sum_over_teams(float value) {
    for (int distance = kWarp / 2; distance >= KeyTeam::kSize; distance /= 2)
      value += __shfl_xor_sync(0xFFFFFFFFU, value, distance);
    return value;
  }

  __device__ void write(int h) {
    const float most = SplitWarp::max(most_[h]);
    rescale(h, fast_exp(most_[h] - most));
    const float total = sum_over_teams(totals_[h]);
    const int64_t row = (token_ * op_.heads + first_head_ + h) * op_.splits + split_;
    const bool writes = h < heads_ && threadIdx.x % kWarp < KeyTeam::kSize;
    ZEROTRAIN_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      for (int k = 0; k < kChunk; ++k) sums_[h][c][k] = sum_over_teams(sums_[h][c][k]);
      Array out = op_.split_outs;
      out.dtype = DType::kFp32;
      if (writes && is_in_head(c)) {
        store(advance(out, row * op_.head_size), column_of(c), op_.head_size,
              sums_[h][c] * (total > 0 ? 1 / total : 0));
      }
    }
    if (writes && KeyTeam::offset() == 0) op_.split_log_sum_exps[row] = most + logf(total);
  }

  const PagedAttention& op_;
  int token_ = 0;
  int split_ = 0;
  int kv_head_ = 0;
  int first_head_ = 0;
  int heads_ = 0;
  Chunk queries_[Heads][kChunks];
  Chunk sums_[Heads][kChunks];
  float most_[Heads];
  float totals_[Heads];
};

template <int Heads>
__host__ __device__ int64_t split_count(const PagedAttention& op) {
  return op.tokens * op.splits * op.kv_heads * warps_for_heads(op, Heads);
}

// With two heads a warp, a third block fits without spilling only on Hopper.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr int kBlocksWithTwoHeads = 3;
#else
constexpr int kBlocksWithTwoHeads = 2;
#endif

template <Format Promised, int Size, int Heads>
__global__ void __launch_bounds__(kThreads,
                                  least_blocks(Promised, 1, Heads > 2 ? 2 : kBlocksWithTwoHeads))
    attend_splits_kernel(const PagedAttention given) {
  const PagedAttention op = specialized<Promised>(given);
  if (SplitWarp::item() >= split_count<Heads>(op)) return;
  AttentionSplit<Size, Heads>(op, static_cast<unsigned>(SplitWarp::item())).run();
}

template <Format Promised, int Size, int Heads>
void attend_splits_in(const PagedAttention& op) {
  launch(attend_splits_kernel<Promised, Size, Heads>, SplitWarp::blocks_for(split_count<Heads>(op)),
         kThreads, op);
}

inline void attend_splits(const PagedAttention& op) {
  constexpr Format kAligned = Format::kAlignedBf16;
  if (op.head_size > 256 || !is_aligned_bf16(op)) {
    return op.head_size > 128 ? attend_splits_in<Format::kAny, kWidestPagedHead, 2>(op)
                              : attend_splits_in<Format::kAny, 128, 2>(op);
  }
  if (op.head_size > 128) return attend_splits_in<kAligned, 256, 2>(op);
  if (op.head_size <= 64) return attend_splits_in<kAligned, 64, 4>(op);
  op.heads > 2 * op.kv_heads ? attend_splits_in<kAligned, 128, 4>(op)
                             : attend_splits_in<kAligned, 128, 2>(op);
}

// A sink is one more split, whose values are zero.
__global__ void __launch_bounds__(kThreads) join_splits_kernel(const PagedAttention op) {
  for_each_chunk_of_rows(op.tokens * op.heads, op.head_size, [&](int64_t row, int64_t column) {
    const float* log_sum_exps = op.split_log_sum_exps + row * op.splits;
    const float sink = op.sinks.data != nullptr ? load_one(op.sinks, row % op.heads) : -INFINITY;
    float most = sink;
    for (int split = 0; split < op.splits; ++split) most = fmaxf(most, log_sum_exps[split]);
    float total = fast_exp(sink - most);
    Chunk sum = {};
    for (int split = 0; split < op.splits; ++split) {
      const float weight = fast_exp(log_sum_exps[split] - most);
      const Array part = advance({op.split_outs.data}, (row * op.splits + split) * op.head_size);
      total += weight;
      sum = sum + load(part, column, op.head_size) * weight;
    }
    store(advance(op.out, row * op.head_size), column, op.head_size, sum * (1 / total));
  });
}

inline void join_splits(const PagedAttention& op) {
  launch(join_splits_kernel, blocks_for(op.tokens * op.heads * op.head_size), kThreads, op);
}

inline void paged_attention(const PagedAttention& op) {
  attend_splits(op);
  join_splits(op);
}

}  // namespace zerotrain::cuda
