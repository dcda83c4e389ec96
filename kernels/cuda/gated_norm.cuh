// CUDA kernels for the gated RMSNorm of each head.
#pragma once

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/recurrent/ops.h"

namespace zerotrain::cuda {

template <class Visitor>
__host__ __device__ void describe(GatedNorm& op, Visitor& visit) {
  visit.size(op.norm.columns);
  visit.size(op.gate.token_stride);
  visit.absent(op.norm.centered);
  visit.activations(op.norm.weight);
  visit.activations(op.x);
  visit.activations(op.gate.array);
  visit.activations(op.out);
}

template <class Visitor>
__host__ __device__ void describe(GatedNormBackward& op, Visitor& visit) {
  describe(op.forward, visit);
  visit.activations(op.d_x);
  visit.activations(op.d_gate);
  visit.other(op.d_weight_slices);
}

__device__ inline Chunk silu(Chunk x) {
  for (int k = 0; k < kChunk; ++k) x[k] *= gate_of(x[k], Activation::kSilu).value;
  return x;
}

// One head of one token. A row past the last one has no columns.
template <bool GatesFirst>
struct GatedRow {
  __device__ GatedRow(const GatedNorm& op, int64_t token, int64_t head)
      : columns(token * op.heads < op.norm.rows ? op.norm.columns : 0),
        first((token * op.heads + head) * columns),
        x(advance(op.x, first)),
        gates(advance(op.gate.array, token * op.gate.token_stride + head * columns)),
        weight(advance(op.norm.weight, GatesFirst ? head * columns : 0)) {
    const float variance = mean_of([this](int64_t i) {
      const Chunk input = unit(i);
      return input * input;
    });
    factor = rsqrtf(variance + op.norm.epsilon);
  }

  template <class Term>
  __device__ float mean_of(Term term) const {
    return row_mean<NarrowRow>(x, columns, term);
  }

  // The normalised row, before the weight is applied.
  __device__ Chunk unit(int64_t i) const {
    const Chunk scaled = load(x, i, columns) * factor;
    return GatesFirst ? scaled * silu(load(gates, i, columns)) : scaled;
  }
  // What multiplies that.
  __device__ Chunk scale(int64_t i) const {
    const Chunk own = load(weight, i, columns);
    return GatesFirst ? own : own * silu(load(gates, i, columns));
  }

  int64_t columns;
  int64_t first;
  Array x, gates, weight;
  float factor = 1;
};

// This team's item is a head of a token, or of a slice of the tokens. There are few enough to be
// divided in 32 bits, which is far quicker.
struct HeadItem {
  __device__ explicit HeadItem(const GatedNorm& op)
      : outer(static_cast<unsigned>(NarrowRow::item()) / static_cast<unsigned>(op.heads)),
        head(static_cast<unsigned>(NarrowRow::item()) % static_cast<unsigned>(op.heads)) {}

  unsigned outer;
  unsigned head;
};

template <Format Promised = Format::kAny, bool GatesFirst = false>
__global__ void __launch_bounds__(kThreads, 4) gated_norm_kernel(const GatedNorm given) {
  const GatedNorm op = specialized<Promised>(given);
  const HeadItem item(op);
  const GatedRow<GatesFirst> row(op, item.outer, item.head);
  NarrowRow::for_each_chunk(row.columns, [&](int64_t i) {
    store(advance(op.out, row.first), i, row.columns, row.unit(i) * row.scale(i));
  });
}

inline void gated_norm(const GatedNorm& op) {
  constexpr Format kUsual = Format::kAlignedBf16;
  const auto usual = op.gates_first ? gated_norm_kernel<kUsual, true> : gated_norm_kernel<kUsual>;
  const auto any = op.gates_first ? gated_norm_kernel<Format::kAny, true> : gated_norm_kernel<>;
  launch(is_aligned_bf16(op) ? usual : any, NarrowRow::blocks_for(op.norm.rows), kThreads, op);
}

// Of all heads together.
__host__ __device__ inline int64_t slices_of(const GatedNormBackward& op) {
  const int64_t rows = op.slice_tokens * op.forward.heads;
  return (op.forward.norm.rows + rows - 1) / rows * op.forward.heads;
}

template <Format Promised = Format::kAny, bool GatesFirst = false>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 1, 2))
    gated_norm_backward_kernel(const GatedNormBackward given) {
  const GatedNormBackward backward = specialized<Promised>(given);
  const GatedNorm& op = backward.forward;
  const HeadItem item(op);
  const int64_t first_token = item.outer * backward.slice_tokens;
  SliceSum<NarrowRow> d_weight(backward.d_weight_slices, NarrowRow::item(),
                               first_token * op.heads < op.norm.rows ? op.norm.columns : 0);
  for (int64_t turn = 0; turn < backward.slice_tokens; ++turn) {
    const GatedRow<GatesFirst> row(op, first_token + turn, item.head);
    const int64_t columns = row.columns;
    const float along_unit = row.mean_of([&](int64_t i) {
      return load(advance(op.out, row.first), i, columns) * row.scale(i) * row.unit(i);
    });
    NarrowRow::for_each_chunk(columns, [&](int64_t i) {
      const Chunk d_out = load(advance(op.out, row.first), i, columns);
      const Chunk weight = load(row.weight, i, columns);
      Chunk x = load(row.x, i, columns);
      Chunk z = load(row.gates, i, columns);
      Chunk of_weight;
      for (int k = 0; k < kChunk; ++k) {
        const Gate gate = gate_of(z[k], Activation::kSilu);
        const float before = GatesFirst ? z[k] * gate.value : 1;
        const float d_normalized = GatesFirst ? d_out[k] : d_out[k] * z[k] * gate.value;
        const float unit = x[k] * before * row.factor;
        const float d_input = (d_normalized * weight[k] - unit * along_unit) * row.factor;
        const float d_silu = GatesFirst ? d_input * x[k] : d_out[k] * unit * weight[k];
        x[k] = d_input * before;
        z[k] = d_silu * (gate.value + z[k] * gate.slope);
        of_weight[k] = d_normalized * unit;
      }
      store(advance(backward.d_x, row.first), i, columns, x);
      store(advance(backward.d_gate, row.first), i, columns, z);
      d_weight.add(i, of_weight, turn == 0);
    });
  }
  d_weight.finish();
}

inline void gated_norm_backward(const GatedNormBackward& op) {
  constexpr Format kUsual = Format::kAlignedBf16;
  const bool first = op.forward.gates_first;
  const auto usual =
      first ? gated_norm_backward_kernel<kUsual, true> : gated_norm_backward_kernel<kUsual>;
  const auto any =
      first ? gated_norm_backward_kernel<Format::kAny, true> : gated_norm_backward_kernel<>;
  launch(is_aligned_bf16(op) ? usual : any, NarrowRow::blocks_for(slices_of(op)), kThreads, op);
}

}  // namespace zerotrain::cuda
