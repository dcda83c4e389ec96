// CUDA kernels for RMSNorm and LayerNorm. A block takes a row at a time, and each thread meets the
// same columns in every pass, so it reads back only what it wrote itself.
#pragma once

#include "kernels/cuda/grid.cuh"

namespace zerotrain::cuda {

// The mean over a row of the chunks that term(index) gives. Lanes past the row's end do not count.
template <class Term>
__device__ float row_mean(int64_t columns, Term term) {
  float sum = 0;
  for_each_chunk_of_block(columns, [&](int64_t i) {
    const Chunk terms = term(i);
    for (int k = 0; k < kChunk; ++k) sum += i + k < columns ? terms[k] : 0;
  });
  return block_sum(sum) / static_cast<float>(columns);
}

// A normalised row, before the weight is applied.
struct StandardRow {
  __device__ StandardRow(const Normalization& norm, Array row)
      : values(row), columns(norm.columns) {
    if (norm.centered) mean = row_mean(columns, *this);
    const float variance = row_mean(columns, [this](int64_t i) {
      const Chunk centered = (*this)(i);
      return centered * centered;
    });
    factor = rsqrtf(variance + norm.epsilon);
  }

  __device__ Chunk operator()(int64_t i) const {
    Chunk x = load(values, i, columns);
    for (int k = 0; k < kChunk; ++k) x[k] = (x[k] - mean) * factor;
    return x;
  }

  Array values;
  int64_t columns;
  float mean = 0;
  float factor = 1;
};

__global__ void __launch_bounds__(kThreads, 1) norm_forward_kernel(const NormForward op) {
  const int64_t columns = op.norm.columns;
  const int64_t first = blockIdx.x * columns;
  const int64_t end = first + columns;
  if (op.addend.data != nullptr) {
    for_each_chunk_of_block(columns, [&](int64_t i) {
      const Chunk sum = load(op.x, first + i, end) + load(op.addend, first + i, end);
      store(op.sum, first + i, end, sum);
      if (op.sum_again.data != nullptr) store(op.sum_again, first + i, end, sum);
    });
  }
  const StandardRow unit(op.norm, advance(op.addend.data != nullptr ? op.sum : op.x, first));
  for_each_chunk_of_block(columns, [&](int64_t i) {
    Chunk out = unit(i) * load(op.norm.weight, i, columns);
    if (op.bias.data != nullptr) out = out + load(op.bias, i, columns);
    store(op.out, first + i, end, out);
  });
}

inline void norm_forward(const NormForward& op) {
  launch(norm_forward_kernel, static_cast<unsigned>(op.norm.rows), kThreads, op);
}

// A thread's columns of its block's row of sums. The first two chunks stay in registers, which
// covers every column up to a hidden size of 4,096.
class SliceSum {
 public:
  __device__ SliceSum(Array slices, int64_t columns)
      : row_(advance(slices, blockIdx.x * columns)),
        columns_(slices.data != nullptr ? columns : 0) {}

  __device__ void add(int64_t i, const Chunk& term, bool first) {
    if (i < kBlockSpan) {
      low_ = low_ + term;
    } else if (i < 2 * kBlockSpan) {
      high_ = high_ + term;
    } else if (i < columns_) {
      store(row_, i, columns_, first ? term : load(row_, i, columns_) + term);
    }
  }

  __device__ void finish() const {
    const int64_t i = int64_t{threadIdx.x} * kChunk;
    store(row_, i, columns_, low_);
    store(row_, kBlockSpan + i, columns_, high_);
  }

 private:
  Array row_;
  int64_t columns_;  // 0 if the sums are not wanted
  Chunk low_{};
  Chunk high_{};
};

__global__ void __launch_bounds__(kThreads, 1) norm_backward_kernel(const NormBackward op) {
  const int64_t columns = op.norm.columns;
  SliceSum d_weight(op.d_weight_slices, columns);
  SliceSum d_bias(op.d_bias_slices, columns);
  const int64_t first_row = blockIdx.x * op.slice_rows;
  for (int64_t row = first_row; row < first_row + op.slice_rows && row < op.norm.rows; ++row) {
    const int64_t first = row * columns;
    const int64_t end = first + columns;
    const StandardRow unit(op.norm, advance(op.sum, first));
    const auto d_unit = [&](int64_t i) {
      return load(op.d_out, first + i, end) * load(op.norm.weight, i, columns);
    };
    const float along_unit = row_mean(columns, [&](int64_t i) { return d_unit(i) * unit(i); });
    const float along_ones = op.norm.centered ? row_mean(columns, d_unit) : 0;
    for_each_chunk_of_block(columns, [&](int64_t i) {
      const Chunk d_out = load(op.d_out, first + i, end);
      const Chunk u = unit(i);
      Chunk d_x = d_unit(i);
      for (int k = 0; k < kChunk; ++k)
        d_x[k] = (d_x[k] - along_ones - u[k] * along_unit) * unit.factor;
      if (op.d_sum.data != nullptr) d_x = d_x + load(op.d_sum, first + i, end);
      store(op.d_x, first + i, end, d_x);
      d_weight.add(i, d_out * u, row == first_row);
      d_bias.add(i, d_out, row == first_row);
    });
  }
  d_weight.finish();
  d_bias.finish();
}

inline void norm_backward(const NormBackward& op) {
  launch(norm_backward_kernel,
         static_cast<unsigned>((op.norm.rows + op.slice_rows - 1) / op.slice_rows), kThreads, op);
}

// A block takes a chunk of the columns.
__global__ void __launch_bounds__(kThreads) add_rows_kernel(const AddRows op) {
  const int64_t i = int64_t{blockIdx.x} * kChunk;
  Chunk sum{};
  for (int64_t row = threadIdx.x; row < op.rows; row += kThreads)
    sum = sum + load(advance(op.terms, row * op.columns), i, op.columns);
  for (int k = 0; k < kChunk; ++k) sum[k] = block_sum(sum[k]);
  if (threadIdx.x == 0) store(op.sum, i, op.columns, load(op.sum, i, op.columns) + sum);
}

inline void add_rows(const AddRows& op) {
  launch(add_rows_kernel, static_cast<unsigned>((op.columns + kChunk - 1) / kChunk), kThreads, op);
}

}  // namespace zerotrain::cuda
