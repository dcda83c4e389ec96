// CUDA kernels for an MoE's router: choosing each token's experts, and sorting by expert.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/experts/ops.h"

namespace zerotrain::cuda {

// A team takes a token. With 128 experts, each thread has one chunk of the logits.
using RoutingTeam = Team<16>;

// An expert and its logit. NaN counts as infinity, so that it ranks first and spoils the weights.
// The number is a float, which is exact here, so that a warp can exchange it.
struct Candidate {
  __device__ bool ranks_before(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && expert < other.expert);
  }

  float logit;
  float expert;
};

// The best of the experts that rank after `last`. Every thread of the team gets it.
__device__ inline Candidate best_after(Array logits, int64_t experts, Candidate last) {
  Candidate best{-INFINITY, INFINITY};
  RoutingTeam::for_each_chunk(experts, [&](int64_t i) {
    const Chunk chunk = load(logits, i, experts);
    for (int k = 0; k < kChunk; ++k) {
      const Candidate own{fminf(chunk[k], INFINITY), static_cast<float>(i + k)};
      if (i + k < experts && last.ranks_before(own) && own.ranks_before(best)) best = own;
    }
  });
  for (int distance = RoutingTeam::kSize / 2; distance > 0; distance /= 2) {
    const Candidate other{__shfl_xor_sync(0xFFFFFFFFU, best.logit, distance),
                          __shfl_xor_sync(0xFFFFFFFFU, best.expert, distance)};
    if (other.ranks_before(best)) best = other;
  }
  return best;
}

__global__ void __launch_bounds__(kThreads) route_kernel(const Routing op) {
  const int64_t token = RoutingTeam::item();
  const int64_t experts = token < op.tokens ? op.experts : 0;
  const bool writes = experts > 0 && RoutingTeam::offset() == 0;
  const Array logits = advance(op.logits, token * experts);
  float* const weights = op.weights + token * op.top_k;
  Candidate chosen{INFINITY, -1};
  float shift = 0;
  float sum = 0;
  for (int64_t j = 0; j < op.top_k; ++j) {
    chosen = best_after(logits, experts, chosen);
    if (j == 0) shift = chosen.logit;
    const float weight = expf(chosen.logit - shift);
    sum += weight;
    if (!writes) continue;
    op.ids[token * op.top_k + j] = static_cast<int64_t>(chosen.expert);
    weights[j] = weight;
  }
  if (!op.renormalizes) {
    sum = 0;
    RoutingTeam::for_each_chunk(experts, [&](int64_t i) {
      const Chunk chunk = load(logits, i, experts, -INFINITY);
      for (int k = 0; k < kChunk; ++k) sum += expf(chunk[k] - shift);
    });
    sum = RoutingTeam::sum(sum);
  }
  for (int64_t j = 0; writes && j < op.top_k; ++j) weights[j] /= sum;
}

inline void route(const Routing& op) {
  launch(route_kernel, RoutingTeam::blocks_for(op.tokens), kThreads, op);
}

__global__ void __launch_bounds__(kThreads) route_backward_kernel(const RoutingBackward backward) {
  const Routing op = backward.forward;
  for_each_chunk_of_rows(op.tokens, op.experts, [&](int64_t token, int64_t i) {
    const int64_t first = token * op.top_k;
    float mean = 0;
    for (int64_t c = first; c < first + op.top_k; ++c)
      mean += op.weights[c] * backward.d_weights[c];
    const Array logits = advance(op.logits, token * op.experts);
    const float shift = load_one(logits, op.ids[first]);
    // The first weight is one over the softmax's sum.
    const float factor = op.renormalizes ? 0 : -mean * op.weights[first];
    Chunk d_logits = load(logits, i, op.experts);
    for (int k = 0; k < kChunk; ++k) d_logits[k] = expf(d_logits[k] - shift) * factor;
    for (int64_t c = first; c < first + op.top_k; ++c) {
      const float own = op.weights[c] * (backward.d_weights[c] - mean);
      for (int k = 0; k < kChunk; ++k) d_logits[k] = op.ids[c] == i + k ? own : d_logits[k];
    }
    store(advance(backward.d_logits, token * op.experts), i, op.experts, d_logits);
  });
}

inline void route_backward(const RoutingBackward& op) {
  launch(route_backward_kernel, blocks_for(op.forward.tokens * op.forward.experts), kThreads, op);
}

// The sort is a counting sort in two kernels. In both, a block takes one segment of the routed
// tokens.
inline unsigned segments_of(const SortRoutedTokens& op) {
  constexpr int64_t kShortestSegment = 512;
  const int64_t segments = 1 + op.routed_tokens / kShortestSegment;
  return static_cast<unsigned>(segments < kSortSegments ? segments : kSortSegments);
}

struct Segment {
  __device__ explicit Segment(const SortRoutedTokens& op)
      : begin(op.routed_tokens * blockIdx.x / gridDim.x),
        end(op.routed_tokens * (blockIdx.x + 1) / gridDim.x) {}

  int64_t begin;
  int64_t end;
};

// The routed token's place among the sorted experts; negative if its expert is not one of them.
__device__ inline int expert_of(const SortRoutedTokens& op, int64_t routed_token) {
  const int64_t expert = op.ids[routed_token] - op.first_expert;
  return expert >= 0 && expert < op.experts ? static_cast<int>(expert) : -1;
}

// Writes to `scratch` how many of each segment's routed tokens go to each expert.
struct CountRoutedTokens {
  SortRoutedTokens sort;
};

__global__ void __launch_bounds__(kThreads)
    count_routed_tokens_kernel(const CountRoutedTokens count) {
  const SortRoutedTokens op = count.sort;
  __shared__ int counts[kMostExperts];
  for (int64_t expert = threadIdx.x; expert < op.experts; expert += kThreads) counts[expert] = 0;
  __syncthreads();
  const Segment segment(op);
  for (int64_t i = segment.begin + threadIdx.x; i < segment.end; i += kThreads) {
    if (const int expert = expert_of(op, i); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  for (int64_t expert = threadIdx.x; expert < op.experts; expert += kThreads)
    op.scratch[blockIdx.x * op.experts + expert] = counts[expert];
}

inline void count_routed_tokens(const CountRoutedTokens& op) {
  launch(count_routed_tokens_kernel, segments_of(op.sort), kThreads, op);
}

// Sets `next` to the row of this segment's first routed token for each expert. The first block also
// writes the experts' ends and counts.
__device__ inline void find_first_rows(const SortRoutedTokens& op, int* next) {
  __shared__ int totals[kMostExperts];
  const int experts = static_cast<int>(op.experts);
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    int total = 0;
    int earlier = 0;
#pragma unroll 16
    for (unsigned segment = 0; segment < gridDim.x; ++segment) {
      const int count = op.scratch[segment * experts + expert];
      total += count;
      earlier += segment < blockIdx.x ? count : 0;
    }
    totals[expert] = total;
    next[expert] = earlier;
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    int start = 0;
#pragma unroll 16
    for (int other = 0; other < expert; ++other) start += totals[other];
    next[expert] += start;
    if (blockIdx.x > 0) continue;
    op.ends[expert] = start + totals[expert];
    store_one(op.counts, expert, static_cast<float>(totals[expert]));
  }
}

__global__ void __launch_bounds__(kThreads) place_routed_tokens_kernel(const SortRoutedTokens op) {
  __shared__ int next[kMostExperts];
  __shared__ int ids[kThreads];
  find_first_rows(op, next);
  const Segment segment(op);
  for (int64_t first = segment.begin; first < segment.end; first += kThreads) {
    const int64_t routed_token = first + threadIdx.x;
    const int id = routed_token < segment.end ? expert_of(op, routed_token) : -1;
    ids[threadIdx.x] = id;
    __syncthreads();
    // The order of atomic additions could differ between runs, so they cannot give the rows.
    int row = id < 0 ? 0 : next[id];
#pragma unroll 16
    for (unsigned other = 0; other < threadIdx.x; ++other) row += ids[other] == id ? 1 : 0;
    __syncthreads();
    if (routed_token < segment.end) op.places[routed_token] = id < 0 ? kElsewhere : row;
    if (id < 0) continue;
    atomicAdd(&next[id], 1);
    if (row < op.rows) op.order[row] = routed_token;
  }
}

inline void place_routed_tokens(const SortRoutedTokens& op) {
  launch(place_routed_tokens_kernel, segments_of(op), kThreads, op);
}

inline void sort_routed_tokens(const SortRoutedTokens& op) {
  count_routed_tokens({op});
  place_routed_tokens(op);
}

// A block takes one segment's tokens for one rank.
__global__ void __launch_bounds__(kThreads) find_ranks_kernel(const FindRanks op) {
  const int64_t segment = blockIdx.x / op.ranks;
  const int64_t rank = blockIdx.x % op.ranks;
  const Share held(op.experts, op.ranks, rank);
  const Share tokens(op.tokens, op.segments, segment);
  __shared__ int counts[2];
  if (threadIdx.x == 0) counts[0] = counts[1] = 0;
  __syncthreads();
  int sent = 0;
  int routed = 0;
  for (int64_t token = tokens.begin + threadIdx.x; token < tokens.end; token += kThreads) {
    const int before = routed;
    for (int64_t c = token * op.top_k; c < (token + 1) * op.top_k; ++c)
      routed += op.ids[c] >= held.begin && op.ids[c] < held.end ? 1 : 0;
    op.destinations[token * op.ranks + rank] = routed > before ? rank : kElsewhere;
    sent += routed > before ? 1 : 0;
  }
  atomicAdd(&counts[0], sent);
  atomicAdd(&counts[1], routed);
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 0; i < 2; ++i)
    store_one(op.counts, 2 * int64_t{blockIdx.x} + i, static_cast<float>(counts[i]));
}

inline void find_ranks(const FindRanks& op) {
  launch(find_ranks_kernel, static_cast<unsigned>(op.segments * op.ranks), kThreads, op);
}

}  // namespace zerotrain::cuda
