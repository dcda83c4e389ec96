// CPU kernels for the gated RMSNorm of each head.
#pragma once

#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/norm.h"
#include "kernels/delta/ops.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline Array gates_of(const GatedNorm& op, int64_t row) {
  return advance(op.gate.array,
                 row / op.heads * op.gate.token_stride + row % op.heads * op.norm.columns);
}

inline Floats silu(Floats x) { return x * sigmoid(x); }

inline void gated_norm(const GatedNorm& op) {
  const int64_t columns = op.norm.columns;
  parallel_rows(op.norm.rows, columns, [&](int64_t row) {
    const StandardRow unit(op.norm, advance(op.x, row * columns));
    for_each_vector(0, columns, [=, gates = gates_of(op, row)](int64_t i, int64_t n) {
      store(op.out, row * columns + i,
            unit(i, n) * load(op.norm.weight, i, n) * silu(load(gates, i, n)), n);
    });
  });
}

inline void gated_norm_backward_row(const GatedNormBackward& backward, int64_t row) {
  const GatedNorm& op = backward.forward;
  const int64_t columns = op.norm.columns;
  const int64_t first = row * columns;
  const Array gates = gates_of(op, row);
  const StandardRow unit(op.norm, advance(op.x, first));
  const float along_unit = row_mean(columns, [&](int64_t i, int64_t n) {
    return load(op.out, first + i, n) * silu(load(gates, i, n)) * load(op.norm.weight, i, n) *
           unit(i, n);
  });
  for_each_vector(0, columns, [=](int64_t i, int64_t n) {
    const Floats d_out = load(op.out, first + i, n);
    const Floats z = load(gates, i, n);
    const Floats weight = load(op.norm.weight, i, n);
    const Floats u = unit(i, n);
    const Gate gate = gate_of(z, Activation::kSilu);
    const Floats d_normalized = d_out * z * gate.value;
    store(backward.d_x, first + i, (d_normalized * weight - u * along_unit) * unit.factor, n);
    store(backward.d_gate, first + i, d_out * u * weight * (gate.value + z * gate.slope), n);
    add_to_slice(backward.d_weight_slices, row / backward.slice_rows * columns + i,
                 d_normalized * u, n, row % backward.slice_rows == 0);
  });
}

inline void gated_norm_backward(const GatedNormBackward& op) {
  const Normalization& norm = op.forward.norm;
  const int64_t slices = (norm.rows + op.slice_rows - 1) / op.slice_rows;
  parallel_rows(slices, op.slice_rows * norm.columns, [&](int64_t slice) {
    const int64_t end = smaller((slice + 1) * op.slice_rows, norm.rows);
    for (int64_t row = slice * op.slice_rows; row < end; ++row) gated_norm_backward_row(op, row);
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
