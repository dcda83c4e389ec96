// A kernel that is made of small matmuls is written once, as a template on a `Block`. On a GPU that
// is a thread block with tensor cores (cuda/tile_matmul.cuh), and on a CPU it is one thread
// (cpu/tile_matmul.h). All threads of a block make every call below. This header needs no LibTorch.
//
//   Block::Tile<Rows, Columns>     a matmul's operand: bf16 in shared memory, or fp32 in the cache
//     load(rows), store(rows)      from and to the device's memory; missing rows load as zeros
//     at(row, column), set(...)    one element
//     partial_dot(tile)            this thread's share of the sum of the elementwise product
//   Block::Sums<Rows, Columns>     a matmul's fp32 result, which starts as zeros
//     add_product(a, b)            either operand may be transposed(tile)
//     for_each(f)                  calls f(row, column, float& value)
//     write(tile), add(sums)
//     dot_rows(tile, row_sums)     each row's dot product with the tile's row
//   Block::for_each<Count>(f)      shares the calls f(index) among the threads
//   Block::sum(value)              over the threads
//   Block::sync()                  only after this may loaded or written tiles be read
#pragma once

#include "kernels/device_code.h"
#include "kernels/ops.h"

namespace zerotrain {

// `count` rows of an array. The first starts at element `first`.
struct StridedRows {
  Array array;
  int64_t first;
  int64_t stride;
  int count;
};

template <class Tile>
struct Transposed {
  static constexpr int kRows = Tile::kColumns;
  static constexpr int kColumns = Tile::kRows;

  const Tile& tile;
};

template <class Tile>
ZEROTRAIN_DEVICE Transposed<Tile> transposed(const Tile& tile) {
  return {tile};
}

// Multiplies each row of the sums by factor(row).
template <class Sums, class Factor>
ZEROTRAIN_DEVICE void scale_rows(Sums& sums, Factor factor) {
  sums.for_each([&](int row, int /*column*/, float& value) { value *= factor(row); });
}

}  // namespace zerotrain
