// CUDA kernels around an MoE's matmuls, which take tokens to their experts and back.
#pragma once

#include "kernels/cuda/elementwise.cuh"
#include "kernels/experts/ops.h"

namespace zerotrain::cuda {

template <class Visitor>
__host__ __device__ void describe(RoutedRows& op, Visitor& visit) {
  visit.size(op.hidden_size);
  visit.activations(op.of_tokens);
  visit.activations(op.of_routed_tokens);
}

template <class Visitor>
__host__ __device__ void describe(ActivateRouted& op, Visitor& visit) {
  describe(op.activation, visit);
}

template <class Visitor>
__host__ __device__ void describe(ActivateRoutedBackward& op, Visitor& visit) {
  describe(op.forward, visit);
  visit.activations(op.d_x);
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads) spread_rows_kernel(const SpreadRows spread) {
  const RoutedRows op = specialized<Promised>(spread.rows);
  for_each_chunk_of_rows(op.tokens, op.hidden_size, [&](int64_t token, int64_t i) {
    const Chunk x = load(advance(op.of_tokens, token * op.hidden_size), i, op.hidden_size);
    for (int64_t c = token * op.top_k; c < (token + 1) * op.top_k; ++c) {
      if (const int64_t row = op.places[c]; row != kElsewhere)
        store(advance(op.of_routed_tokens, row * op.hidden_size), i, op.hidden_size, x);
    }
  });
}

inline void spread_rows(const SpreadRows& op) {
  launch(is_aligned_bf16(op.rows) ? spread_rows_kernel<Format::kAlignedBf16> : spread_rows_kernel<>,
         blocks_for(op.rows.tokens * op.rows.hidden_size), kThreads, op);
}

// An expert's intermediate size is often below 1,024, so a warp takes a row.
using ExpertTeam = Team<kWarp>;

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads) activate_routed_kernel(const ActivateRouted given) {
  const ActivationForward op = specialized<Promised>(given).activation;
  const int64_t row = ExpertTeam::item();
  if (row >= op.rows) return;
  const float weight = given.weights[given.order[row]];
  ExpertTeam::for_each_chunk(op.columns, [&](int64_t i) {
    store(advance(op.out, row * op.columns), i, op.columns, activated(op, row, i) * weight);
  });
}

inline void activate_routed(const ActivateRouted& op) {
  launch(
      is_aligned_bf16(op) ? activate_routed_kernel<Format::kAlignedBf16> : activate_routed_kernel<>,
      ExpertTeam::blocks_for(op.activation.rows), kThreads, op);
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 0))
    activate_routed_backward_kernel(const ActivateRoutedBackward given) {
  const ActivateRoutedBackward backward = specialized<Promised>(given);
  const ActivationForward op = backward.forward.activation;
  const int64_t row = ExpertTeam::item();
  if (row >= op.rows) return;  // with its whole warp
  const int64_t routed_token = backward.forward.order[row];
  const float weight = backward.forward.weights[routed_token];
  const int64_t first = input_start(op, row);
  float dot = 0;
  ExpertTeam::for_each_chunk(op.columns, [&](int64_t i) {
    const Chunk d_out = load(advance(op.out, row * op.columns), i, op.columns);
    Chunk x = load(advance(op.x, first), i, op.columns);
    Chunk up = load_up(op, advance(op.x, first), i);
    for (int k = 0; k < kChunk; ++k) {
      const ActivationInputs in(x[k], up[k], op.function);
      const Gate gate = gate_of(in.x, op.function);
      dot += d_out[k] * in.activated(gate);
      x[k] = in.d_x(gate, d_out[k] * weight);
      up[k] = in.d_up(gate, d_out[k] * weight);
    }
    store(advance(backward.d_x, first), i, op.columns, x);
    if (op.gated) store(advance(backward.d_x, first + op.columns), i, op.columns, up);
  });
  dot = ExpertTeam::sum(dot);
  if (ExpertTeam::offset() == 0) backward.d_weights[routed_token] = dot;
}

inline void activate_routed_backward(const ActivateRoutedBackward& op) {
  launch(is_aligned_bf16(op) ? activate_routed_backward_kernel<Format::kAlignedBf16>
                             : activate_routed_backward_kernel<>,
         ExpertTeam::blocks_for(op.forward.activation.rows), kThreads, op);
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads) combine_rows_kernel(const CombineRows combine) {
  const RoutedRows op = specialized<Promised>(combine.rows);
  for_each_chunk_of_rows(op.tokens, op.hidden_size, [&](int64_t token, int64_t i) {
    const Array out = advance(op.of_tokens, token * op.hidden_size);
    Chunk sum{};
    for (int64_t c = token * op.top_k; c < (token + 1) * op.top_k; ++c) {
      if (const int64_t row = op.places[c]; row != kElsewhere)
        sum = sum + load(advance(op.of_routed_tokens, row * op.hidden_size), i, op.hidden_size);
    }
    store(out, i, op.hidden_size, combine.adds ? sum + load(out, i, op.hidden_size) : sum);
  });
}

inline void combine_rows(const CombineRows& op) {
  launch(
      is_aligned_bf16(op.rows) ? combine_rows_kernel<Format::kAlignedBf16> : combine_rows_kernel<>,
      blocks_for(op.rows.tokens * op.rows.hidden_size), kThreads, op);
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
