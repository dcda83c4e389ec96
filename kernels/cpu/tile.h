// A register-tiled matrix product on small, packed matrices that stay in cache.
//
// Operands are made of 32-bit units. With Depth 1 a unit is a float. With Depth 2 it is two bf16
// values that are neighbours along the summed dimension, which one instruction multiplies and adds.
#pragma once

#include <new>

#include "kernels/cpu/vector.h"

namespace zerotrain::ZEROTRAIN_ISA {

constexpr int64_t kTileRows = 4;
constexpr int64_t kTileVectors = kLanes == 16 ? 4 : 2;  // as many as the registers hold
constexpr int64_t kTileColumns = kTileVectors * kLanes;

inline int64_t padded(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// A zeroed matrix of units or floats. Its rows are aligned, and padded so that a power-of-two width
// does not map them all to the same cache sets.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : stride_(padded(columns, 32) + 16),
        data_(new (std::align_val_t{64}) float[rows * stride_]()) {}
  Matrix(const Matrix&) = delete;
  ~Matrix() { operator delete[](data_, std::align_val_t{64}); }

  int64_t stride() const { return stride_; }
  float* operator[](int64_t row) const { return data_ + row * stride_; }
  Floats& vector(int64_t row, int64_t column) const {
    return *reinterpret_cast<Floats*>((*this)[row] + column);
  }

 private:
  int64_t stride_;
  float* data_;
};

// Writes columns [column, column + kLanes) of a row whose columns are summed over.
template <int Depth>
void pack_across(const Matrix& target, int64_t row, int64_t column, Floats values) {
  store({target[row], Depth == 1 ? DType::kFp32 : DType::kBf16}, column, values);
}

// Units from the same columns of Depth consecutive rows, for when rows are summed over.
template <int Depth>
Floats pack_down(const Floats (&rows)[Depth]) {
  if constexpr (Depth == 1) {
    return rows[0];
  } else {
    return bits_as<Floats>(widen(to_bf16(rows[0])) | widen(to_bf16(rows[1])) << 16);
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

  static Left rows_of(const Matrix& matrix) { return {matrix[0], matrix.stride(), 1}; }
  static Left columns_of(const Matrix& matrix) { return {matrix[0], 1, matrix.stride()}; }
};

// Each is a multiple of the tile's, but for the units.
struct ProductSize {
  int64_t rows;
  int64_t columns;
  int64_t units;
  // Those before these are left out.
  int64_t first_column = 0;
  int64_t first_unit = 0;
};

template <int Depth>
void multiply_tile(const Matrix& out, Left a, const Matrix& b, ProductSize size, bool accumulate,
                   int64_t row, int64_t column) {
  Floats sums[kTileRows][kTileVectors];
  const auto for_each_sum = [&](auto visit) {
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows * kTileVectors; ++i)
      visit(sums[i / kTileVectors][i % kTileVectors], i / kTileVectors, i % kTileVectors * kLanes);
  };
  for_each_sum([&](Floats& sum, int64_t r, int64_t c) {
    sum = accumulate ? out.vector(row + r, column + c) : Floats{};
  });
  for (int64_t k = size.first_unit; k < size.units; ++k) {
    for_each_sum([&](Floats& sum, int64_t r, int64_t c) {
      const auto unit = bits_as<uint32_t>(a.data[(row + r) * a.row_stride + k * a.unit_stride]);
      sum = multiply_add<Depth>(sum, bits_as<Floats>(Words{} + unit), b.vector(k, column + c));
    });
  }
  for_each_sum([&](Floats& sum, int64_t r, int64_t c) { out.vector(row + r, column + c) = sum; });
}

// out = a b, or out += a b.
template <int Depth>
[[gnu::flatten]] void multiply(const Matrix& out, Left a, const Matrix& b, ProductSize size,
                               bool accumulate = false) {
  for (int64_t column = size.first_column; column < size.columns; column += kTileColumns) {
    for (int64_t row = 0; row < size.rows; row += kTileRows)
      multiply_tile<Depth>(out, a, b, size, accumulate, row, column);
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
