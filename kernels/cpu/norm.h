// CPU kernels for RMSNorm and LayerNorm. A row stays in cache between its passes, so backward
// computes its statistics again instead of saving them.
#pragma once

#include "kernels/cpu/parallel.h"

namespace zerotrain::ZEROTRAIN_ISA {

// The mean of term(index, count) over a row. Lanes past the row's end do not count.
template <class Term>
float row_mean(int64_t columns, Term term) {
  Floats sum{};
  for_each_vector(0, columns, [&](int64_t i, int64_t n) { sum += first_lanes(term(i, n), n, 0); });
  return sum_of_lanes(sum) / static_cast<float>(columns);
}

// A normalised row, before the weight is applied.
struct StandardRow {
  StandardRow(const Normalization& norm, Array row) : values(row) {
    if (norm.centered) mean = row_mean(norm.columns, *this);
    const float variance = row_mean(
        norm.columns, [this](int64_t i, int64_t n) { return (*this)(i, n) * (*this)(i, n); });
    factor = 1 / __builtin_sqrtf(variance + norm.epsilon);
  }

  Floats operator()(int64_t i, int64_t n) const { return (load(values, i, n) - mean) * factor; }

  Array values;
  float mean = 0;
  float factor = 1;
};

inline void norm_forward(const NormForward& op) {
  const int64_t columns = op.norm.columns;
  parallel_rows(op.norm.rows, columns, [&](int64_t row) {
    const int64_t first = row * columns;
    if (op.addend.data != nullptr) {
      for_each_vector(first, first + columns, [op](int64_t i, int64_t n) {
        const Floats sum = load(op.x, i, n) + load(op.addend, i, n);
        store(op.sum, i, sum, n);
        if (op.sum_again.data != nullptr) store(op.sum_again, i, sum, n);
      });
    }
    const StandardRow unit(op.norm, advance(op.addend.data != nullptr ? op.sum : op.x, first));
    for_each_vector(0, columns, [=](int64_t i, int64_t n) {
      const Floats bias = op.bias.data != nullptr ? load(op.bias, i, n) : Floats{};
      store(op.out, first + i, unit(i, n) * load(op.norm.weight, i, n) + bias, n);
    });
  });
}

// The first term of a slice replaces what is there.
inline void add_to_slice(Array slices, int64_t index, Floats term, int64_t count, bool first) {
  if (slices.data != nullptr)
    store(slices, index, first ? term : load(slices, index, count) + term, count);
}

inline void norm_backward_row(const NormBackward& op, int64_t row) {
  const int64_t columns = op.norm.columns;
  const int64_t first = row * columns;
  const int64_t in_slices = row / op.slice_rows * columns;
  const bool starts_slice = row % op.slice_rows == 0;
  const StandardRow unit(op.norm, advance(op.sum, first));
  const auto d_unit = [=](int64_t i, int64_t n) {
    return load(op.d_out, first + i, n) * load(op.norm.weight, i, n);
  };
  const float along_unit =
      row_mean(columns, [&](int64_t i, int64_t n) { return d_unit(i, n) * unit(i, n); });
  const float along_ones = op.norm.centered ? row_mean(columns, d_unit) : 0;
  for_each_vector(0, columns, [=](int64_t i, int64_t n) {
    const Floats d_out = load(op.d_out, first + i, n);
    const Floats u = unit(i, n);
    const Floats d_sum = op.d_sum.data != nullptr ? load(op.d_sum, first + i, n) : Floats{};
    store(op.d_x, first + i, (d_unit(i, n) - along_ones - u * along_unit) * unit.factor + d_sum, n);
    add_to_slice(op.d_weight_slices, in_slices + i, d_out * u, n, starts_slice);
    add_to_slice(op.d_bias_slices, in_slices + i, d_out, n, starts_slice);
  });
}

inline void norm_backward(const NormBackward& op) {
  const int64_t slices = (op.norm.rows + op.slice_rows - 1) / op.slice_rows;
  parallel_rows(slices, op.slice_rows * op.norm.columns, [&](int64_t slice) {
    const int64_t end = smaller((slice + 1) * op.slice_rows, op.norm.rows);
    for (int64_t row = slice * op.slice_rows; row < end; ++row) norm_backward_row(op, row);
  });
}

inline void add_rows(const AddRows& op) {
  for_each_vector(0, op.columns, [op](int64_t i, int64_t n) {
    Floats sum{};
    for (int64_t row = 0; row < op.rows; ++row) sum += load(op.terms, row * op.columns + i, n);
    store(op.sum, i, load(op.sum, i, n) + sum, n);
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
