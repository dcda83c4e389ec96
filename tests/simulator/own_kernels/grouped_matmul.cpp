#include "tests/simulator/own_kernels/grouped_matmul.h"

#include <algorithm>
#include <array>

#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/grouped_tiles.cuh"
#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/gpu/memory.h"

namespace simulator {
namespace {

using namespace zerotrain;
using cuda::kGroupedTile;

bool is_gradient(const GroupedMatmul& op) { return op.form == GroupedForm::kWeightGradient; }

// Returns the regions that the matmul accesses, and points its arrays at their bytes.
std::vector<Region> regions_of(GroupedMatmul& op) {
  std::vector<Region> regions = {{op.ends, op.experts * sizeof *op.ends}};
  op.ends = static_cast<const int32_t*>(bytes_at(op.ends));
  const auto add = [&](Array& array, int64_t rows, int64_t columns, bool written) {
    if (size_of(array.dtype) != 2 || array.dtype != op.out.dtype)
      fault("the grouped matmul needs arrays of one 16-bit type");
    if (reinterpret_cast<uintptr_t>(array.data) % 16 != 0 || columns % kGroupedAlignment != 0)
      fault("the grouped matmul is given rows that are not aligned to 16 bytes");
    regions.push_back({array.data, static_cast<size_t>(2 * rows * columns), written});
    array.data = bytes_at(array.data);
  };
  for (GroupedTerm* term : {&op.term, &op.low_rank}) {
    if (term->width == 0) continue;
    add(term->left, op.rows, term->width, false);
    add(term->right, is_gradient(op) ? op.rows : op.experts * term->width, op.columns, false);
  }
  add(op.out, is_gradient(op) ? op.experts * op.term.width : op.rows, op.columns, true);
  return regions;
}

// The experts are taken to have equal numbers of rows.
pricing::Matmul describe(const GroupedMatmul& op) {
  const int64_t experts = std::clamp<int64_t>(op.rows, 1, op.experts);
  const int64_t rows = (op.rows + experts - 1) / experts;
  const int64_t steps = (op.low_rank.width + cuda::kGroupedStep - 1) / cuda::kGroupedStep;
  return {.m = is_gradient(op) ? op.term.width : rows,
          .n = op.columns,
          .k = is_gradient(op) ? rows : op.term.width + steps * cuda::kGroupedStep,
          .batch = is_gradient(op) ? op.experts : experts,
          .accumulates = op.adds,
          .grouped = true,
          .tile = kGroupedTile};
}

void compute_tile(const GroupedMatmul& op, const cuda::GroupedTile& tile) {
  const int rows = std::min(kGroupedTile, tile.rows() - tile.first_row());
  const int columns = std::min(kGroupedTile, tile.columns() - tile.first_column());
  const auto element = [&](const uint16_t* matrix, int64_t stride, bool transposed, int i, int j) {
    return cuda::widen(matrix[transposed ? j * stride + i : i * stride + j], op.out.dtype);
  };
  std::vector<std::array<float, kGroupedTile>> sums(rows);
  std::array<float, kGroupedTile> right{};
  for (const GroupedTerm& term : {op.term, op.low_rank}) {
    const cuda::TileOperands in = tile.operands(term);
    for (int k = 0; k < in.depth; ++k) {
      for (int j = 0; j < columns; ++j) {
        right[j] = element(in.right, in.right_stride, op.form == GroupedForm::kOutIn, k,
                           tile.first_column() + j);
      }
      for (int i = 0; i < rows; ++i) {
        const float left =
            element(in.left, in.left_stride, is_gradient(op), tile.first_row() + i, k);
        for (int j = 0; j < columns; ++j) sums[i][j] += left * right[j];
      }
    }
  }
  const Array out{tile.out(), op.out.dtype};
  for (int i = 0; i < rows; ++i) {
    const int64_t first = (tile.first_row() + i) * op.columns + tile.first_column();
    for (int j = 0; j < columns; ++j)
      cuda::store_one(out, first + j, sums[i][j] + (op.adds ? cuda::load_one(out, first + j) : 0));
  }
}

}  // namespace

void launch_grouped_matmul(Work work, const KernelLaunch& launch) {
  if (Machine::current().specification().capability < 80)
    fault("the grouped matmul needs compute capability 8.0");
  GroupedMatmul op = *static_cast<const GroupedMatmul*>(launch.arguments[0]);
  work.count(Count::kKernelLaunches);
  work.count(Count::kGemms);
  work.count(Count::kGemmFlops, 2 * op.rows * (op.term.width + op.low_rank.width) * op.columns);
  charge_for(work, describe(op));
  if (!work.touch(regions_of(op))) return;
  for (unsigned block = 0; block < launch.blocks; ++block) {
    if (const cuda::GroupedTile tile(op, block); !tile.is_idle()) compute_tile(op, tile);
  }
}

}  // namespace simulator
