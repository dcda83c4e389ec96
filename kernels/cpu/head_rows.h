// An attention head's rows, on their way into and out of the packed matrices of tile.h.
#pragma once

#include "kernels/cpu/tile.h"

namespace zerotrain::ZEROTRAIN_ISA {

// One head's rows for some consecutive tokens. Everything outside them reads as zero.
struct HeadRows {
  Array array;
  int64_t stride;
  int64_t rows;
  int64_t columns;

  HeadRows from(int64_t row) const {
    return {advance(array, row * stride), stride, rows - row, columns};
  }

  int64_t padded_columns() const { return padded(columns, kTileColumns); }

  [[gnu::always_inline]] Floats read(int64_t row, int64_t column) const {
    if (row >= rows || column >= columns) return Floats{};
    const int64_t at = row * stride + column;
    // Rows lie too far apart for the processor to prefetch them by itself.
    __builtin_prefetch(advance(array, at + 8 * stride).data);
    return column + kLanes <= columns ? load(array, at) : load(array, at, columns - column);
  }
};

// Packs rows for a matmul that sums over the head dimension.
template <int Depth>
void pack_rows_across(Matrix target, HeadRows source, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < source.padded_columns(); i += kLanes)
      pack_across<Depth>(target, row, i, source.read(row, i));
  }
}

// Packs rows for a matmul that sums over the tokens.
template <int Depth>
void pack_rows_down(Matrix target, HeadRows source, int64_t rows) {
  for (int64_t row = 0; row < rows; row += Depth) {
    for (int64_t i = 0; i < source.padded_columns(); i += kLanes) {
      Floats together[Depth];
      for (int d = 0; d < Depth; ++d) together[d] = source.read(row + d, i);
      target.vector(row / Depth, i) = pack_down<Depth>(together);
    }
  }
}

inline void write_rows(HeadRows target, Matrix source, int64_t rows) {
  for (int64_t row = 0; row < smaller(rows, target.rows); ++row) {
    __builtin_prefetch(advance(target.array, (row + 8) * target.stride).data, 1);
    for_each_vector(0, target.columns, [=](int64_t i, int64_t n) {
      store(target.array, row * target.stride + i, source.vector(row, i), n);
    });
  }
}

// The dot products of the first kLanes rows of `a` and `b`, one in each lane.
inline Floats dot_products(HeadRows a, HeadRows b) {
  Floats partial[kLanes] = {};
  for (int64_t row = 0; row < kLanes; ++row) {
    for (int64_t i = 0; i < a.columns; i += kLanes) partial[row] += a.read(row, i) * b.read(row, i);
  }
  transpose(partial);
  Floats sums{};
  for (const Floats part : partial) sums += part;
  return sums;
}

}  // namespace zerotrain::ZEROTRAIN_ISA
