// Which tile of a grouped matmul's result each block computes, and from what.
#pragma once

#include "kernels/cuda/platform.cuh"
#include "kernels/experts/grouped_matmul.h"

namespace zerotrain::cuda {

constexpr int kGroupedTile = 128;  // a tile's rows, and its columns
constexpr int kGroupedStep = 32;   // a block takes this much of the summed dimension at a time

__host__ __device__ inline int tiles_in(int64_t size) {
  return static_cast<int>((size + kGroupedTile - 1) / kGroupedTile);
}

// The host does not know the experts' sizes, so it allows each expert one partly filled tile.
inline unsigned blocks_for(const GroupedMatmul& op) {
  const int64_t row_tiles = op.form == GroupedForm::kWeightGradient
                                ? op.experts * tiles_in(op.term.width)
                                : op.rows / kGroupedTile + op.experts;
  return static_cast<unsigned>(row_tiles * tiles_in(op.columns));
}

// The operands of one expert's matmul. Either may be stored transposed, as the form says.
struct TileOperands {
  uint16_t* left;
  uint16_t* right;
  int left_stride;
  int right_stride;
  int depth;  // the summed dimension, which may be 0
};

class GroupedTile {
 public:
  __device__ GroupedTile(const GroupedMatmul& op, unsigned block)
      : form_(op.form), columns_(static_cast<int>(op.columns)) {
    const int row_tile = static_cast<int>(block / tiles_in(columns_));
    first_column_ = static_cast<int>(block % tiles_in(columns_)) * kGroupedTile;
    const bool is_gradient = form_ == GroupedForm::kWeightGradient;
    expert_ = is_gradient ? row_tile / tiles_in(op.term.width) : expert_of(op, row_tile);
    begin_ = begin_of(op, expert_);
    count_ = op.ends[expert_] - begin_;
    rows_ = is_gradient ? static_cast<int>(op.term.width) : count_;
    first_row_ = (row_tile - (is_gradient ? expert_ * tiles_in(rows_) : first_tile(op, expert_))) *
                 kGroupedTile;
    out_ = elements(op.out) + (is_gradient ? int64_t{expert_} * rows_ : begin_) * op.columns;
    is_idle_ = first_row_ >= rows_ || (count_ == 0 && op.adds);
  }

  __device__ bool is_idle() const { return is_idle_; }
  // The expert's whole result, which is row-major, and where in it the tile starts.
  __device__ uint16_t* out() const { return out_; }
  __device__ int rows() const { return rows_; }
  __device__ int columns() const { return columns_; }
  __device__ int first_row() const { return first_row_; }
  __device__ int first_column() const { return first_column_; }

  __device__ TileOperands operands(const GroupedTerm& term) const {
    const int width = static_cast<int>(term.width);
    if (width == 0) return {};
    uint16_t* const left = elements(term.left) + begin_ * term.width;
    if (form_ == GroupedForm::kWeightGradient)
      return {left, elements(term.right) + int64_t{begin_} * columns_, width, columns_, count_};
    return {left, elements(term.right) + expert_ * term.width * columns_, width,
            form_ == GroupedForm::kOutIn ? width : columns_, width};
  }

 private:
  __device__ static uint16_t* elements(Array array) { return static_cast<uint16_t*>(array.data); }

  __device__ static int begin_of(const GroupedMatmul& op, int expert) {
    return expert == 0 ? 0 : op.ends[expert - 1];
  }

  // This leaves room for all tiles of the experts before, and needs no sum over them.
  __device__ static int first_tile(const GroupedMatmul& op, int expert) {
    return begin_of(op, expert) / kGroupedTile + expert;
  }

  __device__ static int expert_of(const GroupedMatmul& op, int row_tile) {
    int expert = 0;
    for (int end = static_cast<int>(op.experts); end - expert > 1;) {
      const int middle = (expert + end) / 2;
      (first_tile(op, middle) <= row_tile ? expert : end) = middle;
    }
    return expert;
  }

  GroupedForm form_;
  int columns_;
  int first_column_;
  int expert_;
  int begin_;  // of the expert's routed tokens
  int count_;
  int rows_;
  int first_row_;
  uint16_t* out_;
  bool is_idle_;
};

}  // namespace zerotrain::cuda
