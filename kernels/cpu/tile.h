// A register-tiled matmul on small, packed matrices that stay in cache.
//
// Operands are made of 32-bit units. With Depth 1 a unit is a float. With Depth 2 it is two bf16
// values that are neighbours along the summed dimension, which one instruction multiplies and adds.
#pragma once

#include <new>
#include <utility>

#include "kernels/cpu/vector.h"

namespace zerotrain::ZEROTRAIN_ISA {

constexpr int64_t kTileRows = 4;
constexpr int64_t kTileVectors = kLanes == 16 ? 4 : 2;  // as many as the registers hold
constexpr int64_t kTileColumns = kTileVectors * kLanes;

inline int64_t padded(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

template <int First, size_t... Lane>
Floats interleave(Floats a, Floats b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

[[gnu::always_inline]] inline void transpose(Floats (&square)[kLanes]) {
  constexpr std::make_index_sequence<kLanes> kAll;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], kAll);
      next[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// A matrix of units or floats. Loops take it by value: for all the compiler knows, a store could
// change whatever they reach through a reference.
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Floats& vector(int64_t row, int64_t column) const {
    return *reinterpret_cast<Floats*>((*this)[row] + column);
  }
  Matrix from(int64_t row) const { return {(*this)[row], stride}; }
};

// A zeroed matrix. Its rows are aligned, and padded so that a power-of-two width does not map them
// all to the same cache sets.
struct OwnedMatrix : Matrix {
  OwnedMatrix(int64_t rows, int64_t columns) : Matrix{nullptr, padded(columns, 32) + 16} {
    data = new (std::align_val_t{64}) float[rows * stride]();
  }
  OwnedMatrix(const OwnedMatrix&) = delete;
  ~OwnedMatrix() { operator delete[](data, std::align_val_t{64}); }
};

// The source's sizes are multiples of kLanes.
inline void transpose(Matrix target, Matrix source, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = source.vector(row + i, column);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) target.vector(column + i, row) = square[i];
    }
  }
}

// Writes columns [column, column + kLanes) of a row whose columns are summed over.
template <int Depth>
void pack_across(Matrix target, int64_t row, int64_t column, Floats values) {
  store({target[row], Depth == 1 ? DType::kFp32 : DType::kBf16}, column, values);
}

template <size_t... Half>
Floats pair_up(Shorts low, Shorts high, std::index_sequence<Half...> /*halves*/) {
  return bits_as<Floats>(__builtin_shufflevector(low, high, (Half / 2 + Half % 2 * kLanes)...));
}

// Makes units from the same columns of Depth consecutive rows, for when rows are summed over.
template <int Depth>
Floats pack_down(const Floats (&rows)[Depth]) {
  if constexpr (Depth == 1) {
    return rows[0];
  } else {
    return pair_up(to_bf16(rows[0]), to_bf16(rows[1]), std::make_index_sequence<2 * kLanes>());
  }
}

template <int Depth>
Floats multiply_add(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
  if constexpr (Depth == 2)
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
#endif
  return sum + a * b;
}

// The left operand, which is only ever read one unit at a time and so may be transposed.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t unit_stride;

  static Left rows_of(Matrix matrix) { return {matrix.data, matrix.stride, 1}; }
  static Left columns_of(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }
};

// `rows` and `columns` are multiples of the tile's sizes. `units` need not be.
struct MatmulSize {
  int64_t rows;
  int64_t columns;
  int64_t units;
};

template <int Depth>
void multiply_tile(Matrix out, Left a, Matrix b, int64_t units, bool accumulate) {
  Floats sums[kTileRows][kTileVectors];
  const auto for_each_sum = [&](auto visit) {
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows * kTileVectors; ++i)
      visit(sums[i / kTileVectors][i % kTileVectors], i / kTileVectors, i % kTileVectors * kLanes);
  };
  for_each_sum(
      [&](Floats& sum, int64_t r, int64_t c) { sum = accumulate ? out.vector(r, c) : Floats{}; });
  for (int64_t k = 0; k < units; ++k) {
    for_each_sum([&](Floats& sum, int64_t r, int64_t c) {
      const auto unit = bits_as<uint32_t>(a.data[r * a.row_stride + k * a.unit_stride]);
      sum = multiply_add<Depth>(sum, bits_as<Floats>(Words{} + unit), b.vector(k, c));
    });
  }
  for_each_sum([&](Floats& sum, int64_t r, int64_t c) { out.vector(r, c) = sum; });
}

// out = a b, or out += a b.
template <int Depth>
[[gnu::flatten, gnu::noinline]] void multiply(Matrix out, Left a, Matrix b, MatmulSize size,
                                              bool accumulate = false) {
  for (int64_t column = 0; column < size.columns; column += kTileColumns) {
    for (int64_t row = 0; row < size.rows; row += kTileRows) {
      multiply_tile<Depth>({out[row] + column, out.stride},
                           {a.data + row * a.row_stride, a.row_stride, a.unit_stride},
                           {b.data + column, b.stride}, size.units, accumulate);
    }
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
