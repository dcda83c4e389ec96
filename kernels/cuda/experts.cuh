// CUDA kernels for MoE, which take tokens to their experts and back.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/experts/ops.h"

namespace zerotrain::cuda {

// The best of the experts that rank after `last`, or of all experts if `last` is -1. NaN ranks
// first.
__device__ inline int64_t best_after(Array logits, int64_t experts, int64_t last) {
  const auto rank = [&](int64_t expert) { return fminf(load_one(logits, expert), INFINITY); };
  const float bound = last < 0 ? INFINITY : rank(last);
  int64_t best = -1;
  float highest = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const float value = rank(expert);
    const bool is_after = value < bound || (value == bound && expert > last);
    if (!is_after || (best >= 0 && value <= highest)) continue;
    best = expert;
    highest = value;
  }
  return best;
}

// Each thread takes a token. Without the launch bound of one block, ptxas aims for more blocks at
// once and spills a register.
__global__ void __launch_bounds__(kThreads, 1) route_kernel(const Routing op) {
  for_each_chunk_of_rows(op.tokens, 1, [&](int64_t token, int64_t /*column*/) {
    const Array logits = advance(op.logits, token * op.experts);
    int64_t* ids = op.ids + token * op.top_k;
    for (int64_t j = 0; j < op.top_k; ++j)
      ids[j] = best_after(logits, op.experts, j == 0 ? -1 : ids[j - 1]);
    const float shift = load_one(logits, ids[0]);
    float sum = 0;
    for (int64_t j = 0; j < (op.renormalizes ? op.top_k : op.experts); ++j)
      sum += expf(load_one(logits, op.renormalizes ? ids[j] : j) - shift);
    for (int64_t j = 0; j < op.top_k; ++j)
      op.weights[token * op.top_k + j] = expf(load_one(logits, ids[j]) - shift) / sum;
  });
}

inline void route(const Routing& op) {
  launch(route_kernel, blocks_for(op.tokens * kChunk), kThreads, op);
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

}  // namespace zerotrain::cuda
