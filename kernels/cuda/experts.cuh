// CUDA kernels for MoE, which take tokens to their experts and back.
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

// Each block takes an expert, and each of its threads takes a range of the routed tokens.
__global__ void __launch_bounds__(kThreads) sort_routed_tokens_kernel(const SortRoutedTokens op) {
  __shared__ int earlier[kThreads];  // tokens routed to the experts before this one
  __shared__ int own[kThreads];
  const int64_t expert = blockIdx.x;
  const int64_t per_thread = (op.routed_tokens + kThreads - 1) / kThreads;
  const int64_t begin = threadIdx.x * per_thread;
  const int64_t end = begin + per_thread < op.routed_tokens ? begin + per_thread : op.routed_tokens;
  earlier[threadIdx.x] = own[threadIdx.x] = 0;
  for (int64_t routed_token = begin; routed_token < end; ++routed_token) {
    earlier[threadIdx.x] += op.ids[routed_token] < expert ? 1 : 0;
    own[threadIdx.x] += op.ids[routed_token] == expert ? 1 : 0;
  }
  __syncthreads();
  int start = 0;
  int before = 0;
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    start += earlier[thread];
    before += thread < threadIdx.x ? own[thread] : 0;
  }
  int place = start + before;
  for (int64_t routed_token = begin; routed_token < end; ++routed_token) {
    if (op.ids[routed_token] != expert) continue;
    op.sorted_ids[place] = expert;
    op.places[routed_token] = place++;
  }
  if (threadIdx.x + 1 < kThreads) return;
  op.ends[expert] = place;
  store_one(op.counts, expert, static_cast<float>(place - start));
}

inline void sort_routed_tokens(const SortRoutedTokens& op) {
  launch(sort_routed_tokens_kernel, static_cast<unsigned>(op.experts), kThreads, op);
}

// Each block takes one routed token.
__global__ void __launch_bounds__(kThreads) spread_rows_kernel(const SpreadRows spread) {
  const RoutedRows op = spread.rows;
  const int64_t routed_token = blockIdx.x;
  const int64_t first = op.places[routed_token] * op.hidden_size;
  const float weight = op.weights == nullptr ? 1 : op.weights[routed_token];
  float dot = 0;
  for_each_chunk_of_block(op.hidden_size, [&](int64_t i) {
    const Chunk x =
        load(advance(op.of_tokens, routed_token / op.top_k * op.hidden_size), i, op.hidden_size);
    store(advance(op.of_routed_tokens, first), i, op.hidden_size, x * weight);
    if (spread.others.data == nullptr) return;
    const Chunk terms = x * load(advance(spread.others, first), i, op.hidden_size);
    for (int k = 0; k < kChunk; ++k) dot += terms[k];
  });
  if (spread.others.data == nullptr) return;
  dot = block_sum(dot);
  if (threadIdx.x == 0) spread.dots[routed_token] = dot;
}

inline void spread_rows(const SpreadRows& op) {
  launch(spread_rows_kernel, static_cast<unsigned>(op.rows.tokens * op.rows.top_k), kThreads, op);
}

__global__ void __launch_bounds__(kThreads) combine_rows_kernel(const CombineRows combine) {
  const RoutedRows op = combine.rows;
  for_each_chunk_of_rows(op.tokens, op.hidden_size, [&](int64_t token, int64_t i) {
    Chunk sum{};
    for (int64_t c = token * op.top_k; c < (token + 1) * op.top_k; ++c) {
      sum = sum +
            load(advance(op.of_routed_tokens, op.places[c] * op.hidden_size), i, op.hidden_size) *
                (op.weights == nullptr ? 1 : op.weights[c]);
    }
    store(advance(op.of_tokens, token * op.hidden_size), i, op.hidden_size, sum);
  });
}

inline void combine_rows(const CombineRows& op) {
  launch(combine_rows_kernel, blocks_for(op.rows.tokens * op.rows.hidden_size), kThreads, op);
}

__global__ void __launch_bounds__(kThreads) add_expert_terms_kernel(const AddExpertTerms op) {
  for_each_chunk_of_rows(op.experts, op.columns, [&](int64_t expert, int64_t i) {
    const Array sums = advance(op.sums, expert * op.columns);
    Chunk term = load(advance(op.terms, expert * op.columns), i, op.columns);
    if (load_one(op.counts, expert) == 0) term = {};
    store(sums, i, op.columns, op.adds ? load(sums, i, op.columns) + term : term);
  });
}

inline void add_expert_terms(const AddExpertTerms& op) {
  launch(add_expert_terms_kernel, blocks_for(op.experts * op.columns), kThreads, op);
}

}  // namespace zerotrain::cuda
