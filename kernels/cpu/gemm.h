// Matmuls on a CPU. Both operands are packed into panels of kLanes rows or columns, which also
// converts and transposes them, and sums stay in fp32 until they are complete. Units are as in
// tile.h.
#pragma once

#include <omp.h>
#include <sys/mman.h>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/tile.h"

namespace zerotrain::ZEROTRAIN_ISA {

// A register tile is half a panel of rows by three panels of columns.
constexpr int kMatmulRows = kLanes == 16 ? 8 : 4;
constexpr int kMatmulVectors = 3;
// A pass sums this many units, over a strip of columns that stays in the second-level cache.
constexpr int64_t kPassUnits = 512;
constexpr int64_t kStripColumns = 192;
// With no more rows, as in decoding, reading the weights takes a good part of the time. A strip is
// then one tile wide, and the next one is prefetched while it is multiplied.
constexpr int64_t kMostRowsOfNarrowStrips = 256;
// A task computes at most this many rows and columns of the result.
constexpr int64_t kTaskRows = 1024;
constexpr int64_t kTaskColumns = 6 * kStripColumns;

// The extra vectors keep neighbouring panels out of each other's cache sets.
using Panel = Floats[kPassUnits + 5];

struct alignas(1 << 21) MatmulScratch {
  Panel right[kStripColumns / kLanes];
  Panel left[kTaskRows / kLanes + 1];              // the last is only prefetched
  Floats sums[kTaskRows * kTaskColumns / kLanes];  // partial sums between passes, tile after tile
};

// The scratch memory is in huge pages, which spread evenly over the caches' sets.
inline MatmulScratch& matmul_scratch() {
  static thread_local struct Owner {
    Owner() : scratch(new MatmulScratch) { madvise(scratch, sizeof *scratch, MADV_HUGEPAGE); }
    ~Owner() { delete scratch; }
    MatmulScratch* scratch;
  } owner;
  return *owner.scratch;
}

// Part of an operand: `outer` rows of the left one or columns of the right one, by `depth` summed
// elements.
struct OperandPart {
  OperandPart(const MatmulOperand& whole, int64_t first_outer, int64_t outer_count,
              int64_t first_depth, int64_t depth_count)
      : array(advance(whole.array,
                      first_outer * whole.outer_stride + first_depth * whole.depth_stride)),
        outer_stride(whole.outer_stride),
        depth_stride(whole.depth_stride),
        outer(outer_count),
        depth(depth_count) {}

  void prefetch(int64_t index) const { __builtin_prefetch(advance(array, index).data); }

  // Up to a vector of consecutive elements, as the bits of bf16 values or as floats.
  template <class Vector, int Depth>
  [[gnu::always_inline]] Vector read(int64_t index, int64_t count) const {
    constexpr int64_t kFull = sizeof(Vector) * Depth / 4;
    Vector values{};
    if constexpr (Depth == 1) {
      if (count > 0) values = count >= kFull ? load(array, index) : load(array, index, count);
    } else if (count >= kFull) {
      std::memcpy(&values, static_cast<const uint16_t*>(array.data) + index, sizeof values);
    } else if (count > 0) {
      std::memcpy(&values, static_cast<const uint16_t*>(array.data) + index, 2 * count);
    }
    return values;
  }

  Array array;
  int64_t outer_stride;
  int64_t depth_stride;
  int64_t outer;
  int64_t depth;
};

// Packs an operand whose summed elements are consecutive.
template <int Depth>
void pack_by_transposing(Panel* panels, const OperandPart part) {
  for (int64_t first = 0; first < part.outer; first += kLanes) {
    for (int64_t k = 0; k < part.depth; k += kLanes * Depth) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) {
        const int64_t index = (first + row) * part.outer_stride + k;
        part.prefetch(index + kLanes * part.outer_stride);
        square[row] =
            part.read<Floats, Depth>(index, first + row < part.outer ? part.depth - k : 0);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int unit = 0; unit < kLanes; ++unit)
        panels[first / kLanes][k / Depth + unit] = square[unit];
    }
  }
}

// Packs an operand whose rows or columns are consecutive.
template <int Depth>
void pack_by_copying(Panel* panels, const OperandPart part) {
  constexpr int64_t kAhead = 16;
  for (int64_t k = 0; k < part.depth; k += Depth) {
    for (int64_t first = 0; first < part.outer; first += kLanes) {
      const int64_t index = k * part.depth_stride + first;
      const int64_t count = part.outer - first;
      part.prefetch(index + (kAhead + first / kLanes % Depth) * part.depth_stride);
      Floats& units = panels[first / kLanes][k / Depth];
      if constexpr (Depth == 1) {
        units = part.read<Floats, 1>(index, count);
      } else {
        const Shorts odd =
            part.read<Shorts, 2>(index + part.depth_stride, k + 1 < part.depth ? count : 0);
        units = bits_as<Floats>(widen(part.read<Shorts, 2>(index, count)) | widen(odd) << 16);
      }
    }
  }
}

template <int Depth>
class MatmulTask {
 public:
  MatmulTask(const Matmul& op, int64_t row, int64_t rows, int64_t column, int64_t columns)
      : op_(op), row_(row), rows_(rows), column_(column), columns_(columns) {}

  void run() {
    const int64_t passes = padded(op_.depth, kPassUnits * Depth) / (kPassUnits * Depth);
    const int64_t pass_depth = padded(padded(op_.depth, passes) / passes, kLanes * Depth);
    const bool narrow = rows_ <= kMostRowsOfNarrowStrips && op_.right.depth_stride == 1;
    const int64_t strip_columns = narrow ? kMatmulVectors * kLanes : kStripColumns;
    for (int64_t k = 0; k < op_.depth; k += pass_depth) {
      const int64_t depth = smaller(pass_depth, op_.depth - k);
      units_ = padded(depth, Depth) / Depth;
      first_pass_ = k == 0;
      last_pass_ = k + depth == op_.depth;
      sums_ = scratch_.sums;
      pack(scratch_.left, {op_.left, row_, rows_, k, depth});
      for (int64_t strip = 0; strip < columns_; strip += strip_columns) {
        const int64_t width = smaller(strip_columns, columns_ - strip);
        pack(scratch_.right, {op_.right, column_ + strip, width, k, depth});
        if (narrow) aim_prefetch_at({op_.right, column_ + strip + width, width, 0, op_.depth});
        multiply_strip(strip, width);
      }
    }
  }

 private:
  static void pack(Panel* panels, const OperandPart& part) {
    part.depth_stride == 1 ? pack_by_transposing<Depth>(panels, part)
                           : pack_by_copying<Depth>(panels, part);
  }

  // Spreads the prefetches evenly over a strip's multiplications, at one cache line each at most.
  void aim_prefetch_at(const OperandPart& next) {
    const int64_t bytes = next.outer * next.outer_stride * size_of(next.array.dtype);
    const int64_t steps = padded(rows_, kMatmulRows) / kMatmulRows * units_;
    upcoming_ = static_cast<const char*>(next.array.data);
    upcoming_step_ = first_pass_ ? smaller<int64_t>(padded(bytes, steps) / steps, 64) : 0;
  }

  void multiply_strip(int64_t strip, int64_t width) {
    for (int64_t row = 0; row < rows_; row += kMatmulRows) {
      for (int64_t column = 0; column < width; column += kMatmulVectors * kLanes) {
        const Panel* right = scratch_.right + column / kLanes;
        if (width - column > 2 * kLanes) {
          multiply_tile<3>(row, strip + column, right);
        } else if (width - column > kLanes) {
          multiply_tile<2>(row, strip + column, right);
        } else {
          multiply_tile<1>(row, strip + column, right);
        }
      }
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void multiply_tile(int64_t row, int64_t column, const Panel* right) {
    constexpr int kSums = kMatmulRows * Vectors;
    Floats* kept = sums_;
    if (!first_pass_ || !last_pass_) sums_ += kSums;
    for (int i = 0; i < kSums && !first_pass_; ++i) __builtin_prefetch(kept + i);
    for (int r = 0; r < kMatmulRows && last_pass_; ++r) {
      for (int v = 0; v < Vectors; ++v)
        __builtin_prefetch(out_at(row + r, column + v * kLanes).data, 1);
    }

    const auto* left =
        reinterpret_cast<const uint32_t*>(scratch_.left[row / kLanes]) + row % kLanes;
    const auto* next_left = reinterpret_cast<const char*>(scratch_.left[row / kLanes + 1]);
    const char* const ahead = upcoming_step_ > 0 ? upcoming_ : next_left;
    const int64_t step = upcoming_step_ > 0 ? upcoming_step_ : int64_t{sizeof(Floats)};
    upcoming_ += upcoming_step_ * units_;
    Floats sums[kSums] = {};
#pragma GCC unroll 4
    for (int64_t k = 0, units = units_; k < units; ++k) {
      __builtin_prefetch(ahead + k * step, 0, 2);
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        const auto factor = bits_as<Floats>(Words{} + left[k * kLanes + i / Vectors]);
        sums[i] = multiply_add<Depth>(sums[i], factor, right[i % Vectors][k]);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) kept[i] = first_pass_ ? sums[i] : kept[i] + sums[i];
    if (last_pass_) write_tile(kept, row, column, Vectors);
  }

  Array out_at(int64_t row, int64_t column) const {
    return advance(op_.out, (row_ + row) * op_.out_stride + column_ + column);
  }

  void write_tile(const Floats* sums, int64_t row, int64_t column, int vectors) const {
    const int64_t width = smaller(columns_ - column, vectors * kLanes);
    const Array bias = op_.bias.data == nullptr ? Array{} : advance(op_.bias, column_ + column);
    for (int64_t r = 0; r < smaller<int64_t>(kMatmulRows, rows_ - row); ++r) {
      for_each_vector(
          0, width,
          [=, out = out_at(row + r, column), adds = op_.accumulate](int64_t i, int64_t n) {
            Floats sum = sums[r * vectors + i / kLanes];
            if (bias.data != nullptr) sum += load(bias, i, n);
            store(out, i, adds ? sum + load(out, i, n) : sum, n);
          });
    }
  }

  const Matmul op_;
  int64_t row_;
  int64_t rows_;
  int64_t column_;
  int64_t columns_;
  MatmulScratch& scratch_ = matmul_scratch();
  Floats* sums_ = nullptr;          // the next tile's partial sums
  const char* upcoming_ = nullptr;  // the next strip's weights
  int64_t upcoming_step_ = 0;
  int64_t units_ = 0;
  bool first_pass_ = true;
  bool last_pass_ = true;
};

// With so few rows, as when generating for one prompt, packing the right operand would take longer
// than multiplying by it.
constexpr int64_t kMostUnpackedRows = 4;

// Each element is a dot product of the operands as they lie. A row of the left operand meets
// `kColumns` columns at a time, which then stay in the first-level cache for the next row.
template <DType Type>
void matmul_of_few_rows(const Matmul op) {
  constexpr int kColumns = 4;
  const Array left{op.left.array.data, Type};
  const Array right{op.right.array.data, Type};
  parallel_rows(padded(op.columns, kColumns) / kColumns, kColumns * op.depth, [&](int64_t group) {
    int64_t starts[kColumns];
    for (int c = 0; c < kColumns; ++c)
      starts[c] = smaller(group * kColumns + c, op.columns - 1) * op.right.outer_stride;
    for (int64_t row = 0; row < op.rows; ++row) {
      Floats sums[kColumns] = {};
      for_each_vector(0, op.depth, [&](int64_t k, int64_t n) {
        const Floats factors = load(left, row * op.left.outer_stride + k, n);
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          __builtin_prefetch(advance(right, starts[c] + kColumns * op.right.outer_stride + k).data);
          sums[c] += factors * load(right, starts[c] + k, n);
        }
      });
      const int64_t first = group * kColumns;
      const int64_t count = smaller<int64_t>(kColumns, op.columns - first);
      Floats results{};
      for (int c = 0; c < kColumns; ++c) results[c] = sum_of_lanes(sums[c]);
      if (op.bias.data != nullptr) results += load(op.bias, first, count);
      const int64_t at = row * op.out_stride + first;
      store(op.out, at, op.accumulate ? results + load(op.out, at, count) : results, count);
    }
  });
}

// An element's sum does not depend on the tasks, and so not on the number of threads.
inline void matmul(const Matmul& op) {
  if (op.rows <= kMostUnpackedRows && op.left.depth_stride == 1 && op.right.depth_stride == 1) {
    if (op.left.array.dtype == DType::kFp32) return matmul_of_few_rows<DType::kFp32>(op);
    if (op.left.array.dtype == DType::kBf16) return matmul_of_few_rows<DType::kBf16>(op);
  }
  const auto parts_of = [](int64_t size, int64_t most) { return padded(size, most) / most; };
  int64_t down = parts_of(op.rows, kTaskRows);
  int64_t across = parts_of(op.columns, kTaskColumns);
  const int threads = op.rows * op.columns * op.depth < (1 << 20) ? 1 : omp_get_max_threads();
  while (down * across % threads != 0 && down * across < 4 * threads)
    ++(op.rows / down > op.columns / across ? down : across);
  const int64_t rows = padded(parts_of(op.rows, down), kLanes);
  const int64_t columns = padded(parts_of(op.columns, across), kMatmulVectors * kLanes);

#pragma omp parallel for schedule(dynamic) collapse(2) if (threads > 1)
  for (int64_t row = 0; row < op.rows; row += rows) {
    for (int64_t column = 0; column < op.columns; column += columns) {
      const int64_t height = smaller(rows, op.rows - row);
      const int64_t width = smaller(columns, op.columns - column);
#ifdef __AVX512BF16__
      if (op.left.array.dtype == DType::kBf16) {
        MatmulTask<2>(op, row, height, column, width).run();
        continue;
      }
#endif
      MatmulTask<1>(op, row, height, column, width).run();
    }
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
