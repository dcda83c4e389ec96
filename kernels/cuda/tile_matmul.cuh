// The `Block` of kernels/tile_matmul.h on a GPU: bf16 tiles in shared memory, multiplied on tensor
// cores into fp32 sums in registers. Its arrays must be bf16, with rows aligned to 16 bytes.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/tile_matmul.h"

namespace zerotrain::cuda {

// The tensor cores multiply squares of this size.
constexpr int kSquare = 16;

template <int Count, class Body>
ZEROTRAIN_DEVICE void for_each_in_block(Body body) {
  ZEROTRAIN_UNROLL
  for (int first = 0; first < Count; first += kThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    if (Count % kThreads == 0 || index < Count) body(index);
  }
}

template <int Rows, int Columns>
struct alignas(16) SharedTile {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;

  ZEROTRAIN_DEVICE float at(int row, int column) const {
    return widen(bits[row][column], DType::kBf16);
  }
  ZEROTRAIN_DEVICE void set(int row, int column, float value) {
    bits[row][column] = static_cast<uint16_t>(narrow(value, DType::kBf16));
  }

  ZEROTRAIN_DEVICE void load(const StridedRows& rows) {
    for_each_chunk([&](int row, int column) {
      const bool exists = row < rows.count;
      copy_async(&bits[row][column], address_in(rows, exists ? row : 0, column), exists);
    });
  }

  ZEROTRAIN_DEVICE void store(const StridedRows& rows) const {
    for_each_chunk([&](int row, int column) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(&bits[row][column]);
      if (row < rows.count) *address_in(rows, row, column) = chunk;
    });
  }

  ZEROTRAIN_DEVICE float partial_dot(const SharedTile& other) const {
    float sum = 0;
    for_each_chunk([&](int row, int column) {
      const Chunk products = chunk_at(row, column) * other.chunk_at(row, column);
      for (int k = 0; k < kChunk; ++k) sum += products[k];
    });
    return sum;
  }

  // The padding puts the same column of eight rows in different banks.
  uint16_t bits[Rows][Columns + kChunk];

 private:
  template <class Body>
  ZEROTRAIN_DEVICE static void for_each_chunk(Body body) {
    constexpr unsigned kAcross = Columns / kChunk;
    for_each_in_block<Rows * kAcross>([&](unsigned i) { body(i / kAcross, i % kAcross * kChunk); });
  }

  ZEROTRAIN_DEVICE static uint4* address_in(const StridedRows& rows, int row, int column) {
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(rows.array.data) + rows.first +
                                    (row * static_cast<int>(rows.stride) + column));
  }

  ZEROTRAIN_DEVICE Chunk chunk_at(int row, int column) const {
    return cuda::load({const_cast<uint16_t*>(bits[row]), DType::kBf16, -1, true}, column, Columns);
  }
};

// The square of a left operand that starts at (row, column). Each eight lanes give the rows of one
// quarter: upper left, lower left, upper right, lower right.
template <int Rows, int Columns>
ZEROTRAIN_DEVICE Fragment square_of(const SharedTile<Rows, Columns>& tile, int row, int column) {
  return load_fragment<false>(
      [&](unsigned lane) { return &tile.bits[row + lane % 16][column + lane / 16 * 8]; });
}

template <class Tile>
ZEROTRAIN_DEVICE Fragment square_of(Transposed<Tile> matrix, int row, int column) {
  return load_fragment<true>([&](unsigned lane) {
    return &matrix.tile.bits[column + lane % 8 + lane / 16 * 8][row + lane / 8 % 2 * 8];
  });
}

// A right operand's square is loaded as the left operand's square of its transpose.
template <int Rows, int Columns>
ZEROTRAIN_DEVICE Transposed<SharedTile<Rows, Columns>> flipped(
    const SharedTile<Rows, Columns>& tile) {
  return {tile};
}

template <class Tile>
ZEROTRAIN_DEVICE const Tile& flipped(Transposed<Tile> matrix) {
  return matrix.tile;
}

// Each warp has a rectangle of the sums. Within that, a thread has every eighth row, and two of
// every eight columns.
template <int Rows, int Columns>
class RegisterSums {
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kWarpsDown = kWarps < Rows / kSquare ? kWarps : Rows / kSquare;
  static constexpr int kWarpsAcross = kWarps / kWarpsDown;
  static constexpr int kWarpRows = Rows / kWarpsDown;
  static constexpr int kWarpColumns = Columns / kWarpsAcross;
  static_assert(kWarpRows % kSquare == 0 && kWarpColumns % kSquare == 0);

  using Quad = Team < kWarp<4 ? kWarp : 4>;  // the threads of a warp that share a row
  static constexpr int kLanesDown = kWarp / Quad::kSize;
  static constexpr int kOwnRows = kWarpRows / kLanesDown;
  static constexpr int kOwnColumns = kWarpColumns / Quad::kSize;

 public:
  struct RowSums {
    ZEROTRAIN_DEVICE float operator[](int row) const {
      float sum = 0;
      for (const auto& part : parts) sum += part[row];
      return sum;
    }

    float parts[kWarpsAcross][Rows];
  };

  template <class Left, class Right>
  ZEROTRAIN_DEVICE void add_product(const Left& a, const Right& b) {
    static_assert(Left::kRows == Rows && Right::kColumns == Columns);
    static_assert(Left::kColumns == Right::kRows);
    // Unrolled further, ptxas loads so many fragments ahead that it spills registers.
#pragma unroll 2
    for (int depth = 0; depth < Left::kColumns; depth += kSquare) {
      Fragment left[kWarpRows / kSquare];
      ZEROTRAIN_UNROLL
      for (int row = 0; row < kWarpRows; row += kSquare)
        left[row / kSquare] = square_of(a, first_row() + row, depth);
      ZEROTRAIN_UNROLL
      for (int column = 0; column < kWarpColumns; column += kSquare) {
        const Fragment right = square_of(flipped(b), first_column() + column, depth);
        ZEROTRAIN_UNROLL
        for (int row = 0; row < kWarpRows; row += kSquare) {
          multiply_fragments(left[row / kSquare], right, values_, row / kLanesDown,
                             column / Quad::kSize);
        }
      }
    }
  }

  template <class Body>
  ZEROTRAIN_DEVICE void for_each(Body body) {
    for_each_own([&](int r, int c) { body(row_of(r), column_of(c), values_[r][c]); });
  }

  ZEROTRAIN_DEVICE void add(const RegisterSums& other) {
    for_each_own([&](int r, int c) { values_[r][c] += other.values_[r][c]; });
  }

  ZEROTRAIN_DEVICE void write(SharedTile<Rows, Columns>& tile) const {
    for_each_own<2>([&](int r, int c) {
      *reinterpret_cast<unsigned*>(&tile.bits[row_of(r)][column_of(c)]) =
          pair_of_bf16(values_[r][c], values_[r][c + 1]);
    });
  }

  ZEROTRAIN_DEVICE void dot_rows(const SharedTile<Rows, Columns>& tile, RowSums& out) const {
    float sums[kOwnRows] = {};
    for_each_own(
        [&](int r, int c) { sums[r] += values_[r][c] * tile.at(row_of(r), column_of(c)); });
    ZEROTRAIN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      const float sum = Quad::sum(sums[r]);
      if (threadIdx.x % Quad::kSize == 0) out.parts[warp() / kWarpsDown][row_of(r)] = sum;
    }
  }

 private:
  ZEROTRAIN_DEVICE static unsigned warp() { return threadIdx.x / kWarp; }
  ZEROTRAIN_DEVICE static int first_row() { return warp() % kWarpsDown * kWarpRows; }
  ZEROTRAIN_DEVICE static int first_column() { return warp() / kWarpsDown * kWarpColumns; }
  ZEROTRAIN_DEVICE static int row_of(int own) {
    return first_row() + threadIdx.x % kWarp / Quad::kSize + own * kLanesDown;
  }
  ZEROTRAIN_DEVICE static int column_of(int own) {
    return first_column() + (threadIdx.x % Quad::kSize + own / 2 * Quad::kSize) * 2 + own % 2;
  }

  template <int Step = 1, class Body>
  ZEROTRAIN_DEVICE static void for_each_own(Body body) {
    ZEROTRAIN_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      ZEROTRAIN_UNROLL
      for (int c = 0; c < kOwnColumns; c += Step) body(r, c);
    }
  }

  float values_[kOwnRows][kOwnColumns] = {};
};

struct Block {
  template <int Rows, int Columns>
  using Tile = SharedTile<Rows, Columns>;
  template <int Rows, int Columns>
  using Sums = RegisterSums<Rows, Columns>;

  // The fewest columns that give every warp a square of a product with 64 rows.
  static constexpr int kNarrowTile = 32;

  template <int Count, class Body>
  ZEROTRAIN_DEVICE static void for_each(Body body) {
    for_each_in_block<Count>(body);
  }
  ZEROTRAIN_DEVICE static float sum(float value) { return block_sum(value); }
  ZEROTRAIN_DEVICE static void sync() {
    wait_for_copies();
    __syncthreads();
  }

  ZEROTRAIN_DEVICE static float exp(float x) { return fast_exp(x); }
  ZEROTRAIN_DEVICE static float rsqrt(float x) { return rsqrtf(x); }
};

}  // namespace zerotrain::cuda
