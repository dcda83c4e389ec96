// The `Block` of kernels/tile_matmul.h on a CPU: one thread, whose tiles and sums are fp32.
#pragma once

#include "kernels/cpu/tile.h"
#include "kernels/tile_matmul.h"

namespace zerotrain::ZEROTRAIN_ISA {

template <int Rows, int Columns>
struct alignas(64) CachedTile {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;

  float at(int row, int column) const { return values[row][column]; }
  void set(int row, int column, float value) { values[row][column] = value; }
  Matrix matrix() const { return {const_cast<float*>(values[0]), Columns + kPadding}; }

  void load(StridedRows rows) {
    for_each_vector_in(Rows, [rows, tile = matrix()](int row, int column) {
      const int64_t index = rows.first + row * rows.stride + column;
      tile.vector(row, column) =
          row < rows.count ? ZEROTRAIN_ISA::load(rows.array, index) : Floats{};
    });
  }

  void store(StridedRows rows) const {
    for_each_vector_in(rows.count, [rows, tile = matrix()](int row, int column) {
      const int64_t index = rows.first + row * rows.stride + column;
      ZEROTRAIN_ISA::store(rows.array, index, tile.vector(row, column));
    });
  }

  float dot_of_row(const CachedTile& other, int row) const {
    Floats sum{};
    for (int column = 0; column < Columns; column += kLanes)
      sum += matrix().vector(row, column) * other.matrix().vector(row, column);
    return sum_of_lanes(sum);
  }

  float partial_dot(const CachedTile& other) const {
    float sum = 0;
    for (int row = 0; row < Rows; ++row) sum += dot_of_row(other, row);
    return sum;
  }

  template <class Body>
  static void for_each_vector_in(int rows, Body body) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < Columns; column += kLanes) body(row, column);
    }
  }

  static constexpr int kPadding = 16;  // or a column would map to few cache sets
  float values[Rows][Columns + kPadding];
};

template <int Rows, int Columns>
class CachedSums {
  using Tile = CachedTile<Rows, Columns>;

 public:
  using RowSums = float[Rows];

  template <class LeftTile, int Depth>
  void add_product(const LeftTile& a, const CachedTile<Depth, Columns>& b) {
    static_assert(LeftTile::kRows == Rows && LeftTile::kColumns == Depth);
    ZEROTRAIN_ISA::multiply<1>(sums_.matrix(), left(a), b.matrix(), {Rows, Columns, Depth},
                               /*accumulate=*/true);
  }

  template <class LeftTile, int Depth>
  void add_product(const LeftTile& a, Transposed<CachedTile<Columns, Depth>> b) {
    CachedTile<Depth, Columns> right;
    transpose(right.matrix(), b.tile.matrix(), Columns, Depth);
    add_product(a, right);
  }

  template <class Body>
  void for_each(Body body) {
    for (int row = 0; row < Rows; ++row) {
#pragma omp simd
      for (int column = 0; column < Columns; ++column) body(row, column, sums_.values[row][column]);
    }
  }

  void add(const CachedSums& other) {
    for_each([&](int row, int column, float& value) { value += other.sums_.at(row, column); });
  }

  void write(Tile& tile) const { tile = sums_; }

  void dot_rows(const Tile& tile, RowSums& out) const {
    for (int row = 0; row < Rows; ++row) out[row] = sums_.dot_of_row(tile, row);
  }

 private:
  template <int Depth>
  static Left left(const CachedTile<Rows, Depth>& tile) {
    return Left::rows_of(tile.matrix());
  }
  template <class Other>
  static Left left(Transposed<Other> matrix) {
    return Left::columns_of(matrix.tile.matrix());
  }

  Tile sums_{};
};

struct Block {
  template <int Rows, int Columns>
  using Tile = CachedTile<Rows, Columns>;
  template <int Rows, int Columns>
  using Sums = CachedSums<Rows, Columns>;

  // The fewest columns that fill the registers under every instruction set.
  static constexpr int kNarrowTile = 64;

  template <int Count, class Body>
  static void for_each(Body body) {
    for (int index = 0; index < Count; ++index) body(index);
  }
  static float sum(float value) { return value; }
  static void sync() {}

  // The library's is slow to underflow, and keeps a loop from being vectorised.
  static float exp(float x) { return exp_of<float, uint32_t>(x); }
  static float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
};

}  // namespace zerotrain::ZEROTRAIN_ISA
