// CPU kernels for the gated RMSNorm of each head.
#pragma once

#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/norm.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline Floats silu(Floats x) { return x * sigmoid(x); }

// One head of one token.
struct GatedRow {
  GatedRow(const GatedNorm& op, int64_t token, int64_t head)
      : first((token * op.heads + head) * op.norm.columns),
        gates_first(op.gates_first),
        x(advance(op.x, first)),
        gates(advance(op.gate.array, token * op.gate.token_stride + head * op.norm.columns)),
        weight(advance(op.norm.weight, gates_first ? head * op.norm.columns : 0)) {
    const float variance = row_mean(op.norm.columns, [this](int64_t i, int64_t n) {
      const Floats input = unit(i, n);
      return input * input;
    });
    factor = 1 / __builtin_sqrtf(variance + op.norm.epsilon);
  }

  // The normalised row, before the weight is applied.
  Floats unit(int64_t i, int64_t n) const {
    const Floats scaled = load(x, i, n) * factor;
    return gates_first ? scaled * silu(load(gates, i, n)) : scaled;
  }
  // What multiplies that.
  Floats scale(int64_t i, int64_t n) const {
    return gates_first ? load(weight, i, n) : load(weight, i, n) * silu(load(gates, i, n));
  }

  int64_t first;
  bool gates_first;
  Array x, gates, weight;
  float factor = 1;
};

inline void gated_norm(const GatedNorm& op) {
  parallel_rows(op.norm.rows, op.norm.columns, [&](int64_t index) {
    const GatedRow row(op, index / op.heads, index % op.heads);
    for_each_vector(0, op.norm.columns, [row, out = op.out](int64_t i, int64_t n) {
      store(out, row.first + i, row.unit(i, n) * row.scale(i, n), n);
    });
  });
}

inline void gated_norm_backward_row(const GatedNormBackward& backward, int64_t token,
                                    int64_t head) {
  const GatedNorm& op = backward.forward;
  const int64_t columns = op.norm.columns;
  const GatedRow row(op, token, head);
  const float along_unit = row_mean(columns, [&](int64_t i, int64_t n) {
    return load(op.out, row.first + i, n) * row.scale(i, n) * row.unit(i, n);
  });
  const int64_t in_slices = (token / backward.slice_tokens * op.heads + head) * columns;
  for_each_vector(0, columns, [=](int64_t i, int64_t n) {
    const Floats d_out = load(op.out, row.first + i, n);
    const Floats x = load(row.x, i, n);
    const Floats z = load(row.gates, i, n);
    const Floats weight = load(row.weight, i, n);
    const Gate gate = gate_of(z, Activation::kSilu);
    const Floats before = row.gates_first ? z * gate.value : splat(1);
    const Floats d_normalized = row.gates_first ? d_out : d_out * z * gate.value;
    const Floats unit = x * before * row.factor;
    const Floats d_input = (d_normalized * weight - unit * along_unit) * row.factor;
    const Floats d_silu = row.gates_first ? d_input * x : d_out * unit * weight;
    store(backward.d_x, row.first + i, d_input * before, n);
    store(backward.d_gate, row.first + i, d_silu * (gate.value + z * gate.slope), n);
    add_to_slice(backward.d_weight_slices, in_slices + i, d_normalized * unit, n,
                 token % backward.slice_tokens == 0);
  });
}

inline void gated_norm_backward(const GatedNormBackward& backward) {
  const GatedNorm& op = backward.forward;
  const int64_t tokens = op.norm.rows / op.heads;
  const int64_t step = backward.slice_tokens;
  parallel_rows((tokens + step - 1) / step, step * op.heads * op.norm.columns, [&](int64_t slice) {
    for (int64_t token = slice * step; token < smaller((slice + 1) * step, tokens); ++token) {
      for (int64_t head = 0; head < op.heads; ++head)
        gated_norm_backward_row(backward, token, head);
    }
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
