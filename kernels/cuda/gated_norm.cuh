// CUDA kernels for the gated RMSNorm of each head.
#pragma once

#include "kernels/cuda/elementwise.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/delta/ops.h"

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

// The rows of a tile are few enough to be divided in 32 bits, which is far quicker.
__device__ inline Array gates_of(const GatedNorm& op, int64_t row) {
  const unsigned token = static_cast<unsigned>(row) / static_cast<unsigned>(op.heads);
  const int64_t head = row - token * op.heads;
  return advance(op.gate.array, token * op.gate.token_stride + head * op.norm.columns);
}

__device__ inline Chunk silu(Chunk x) {
  for (int k = 0; k < kChunk; ++k) x[k] *= gate_of(x[k], Activation::kSilu).value;
  return x;
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 4))
    gated_norm_kernel(const GatedNorm given) {
  const GatedNorm op = specialized<Promised>(given);
  const int64_t row = NarrowRow::item();
  const int64_t columns = row < op.norm.rows ? op.norm.columns : 0;
  const StandardRow<NarrowRow> unit(op.norm, advance(op.x, row * columns), columns);
  NarrowRow::for_each_chunk(columns, [&](int64_t i) {
    const Chunk gate = silu(load(gates_of(op, row), i, columns));
    store(advance(op.out, row * columns), i, columns,
          unit(i) * load(op.norm.weight, i, columns) * gate);
  });
}

inline void gated_norm(const GatedNorm& op) {
  launch(is_aligned_bf16(op) ? gated_norm_kernel<Format::kAlignedBf16> : gated_norm_kernel<>,
         NarrowRow::blocks_for(op.norm.rows), kThreads, op);
}

__host__ __device__ inline int64_t slices_of(const GatedNormBackward& op) {
  return (op.forward.norm.rows + op.slice_rows - 1) / op.slice_rows;
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 1, 2))
    gated_norm_backward_kernel(const GatedNormBackward given) {
  const GatedNormBackward backward = specialized<Promised>(given);
  const GatedNorm& op = backward.forward;
  const int64_t slice = NarrowRow::item();
  SliceSum<NarrowRow> d_weight(backward.d_weight_slices, slice,
                               slice < slices_of(backward) ? op.norm.columns : 0);
  for (int64_t turn = 0; turn < backward.slice_rows; ++turn) {
    const int64_t row = slice * backward.slice_rows + turn;
    const int64_t columns = row < op.norm.rows ? op.norm.columns : 0;
    const auto own = [&](Array rows) { return advance(rows, row * columns); };
    const Array gates = gates_of(op, row);
    const StandardRow<NarrowRow> unit(op.norm, own(op.x), columns);
    const float along_unit = unit.mean_of([&](int64_t i) {
      return load(own(op.out), i, columns) * silu(load(gates, i, columns)) *
             load(op.norm.weight, i, columns) * unit(i);
    });
    NarrowRow::for_each_chunk(columns, [&](int64_t i) {
      const Chunk d_out = load(own(op.out), i, columns);
      const Chunk z = load(gates, i, columns);
      const Chunk weight = load(op.norm.weight, i, columns);
      const Chunk u = unit(i);
      Chunk d_normalized;
      Chunk d_x;
      Chunk d_gate;
      for (int k = 0; k < kChunk; ++k) {
        const Gate gate = gate_of(z[k], Activation::kSilu);
        d_normalized[k] = d_out[k] * z[k] * gate.value;
        d_x[k] = (d_normalized[k] * weight[k] - u[k] * along_unit) * unit.factor;
        d_gate[k] = d_out[k] * u[k] * weight[k] * (gate.value + z[k] * gate.slope);
      }
      store(own(backward.d_x), i, columns, d_x);
      store(own(backward.d_gate), i, columns, d_gate);
      d_weight.add(i, d_normalized * u, turn == 0);
    });
  }
  d_weight.finish();
}

inline void gated_norm_backward(const GatedNormBackward& op) {
  launch(is_aligned_bf16(op) ? gated_norm_backward_kernel<Format::kAlignedBf16>
                             : gated_norm_backward_kernel<>,
         NarrowRow::blocks_for(slices_of(op)), kThreads, op);
}

}  // namespace zerotrain::cuda
