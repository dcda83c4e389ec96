// CUDA kernels for RMSNorm and LayerNorm. A team of threads takes a row at a time. Each thread
// meets the same columns in every sweep over the row, so it reads back only what it wrote itself.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/specialization.cuh"

namespace zerotrain::cuda {

// A row of up to kNarrowNorm columns, such as one head's, would leave most of a block idle.
using WideRow = Team<kThreads>;
using NarrowRow = Team<16>;

// Only RMSNorm is specialised.
template <class Visitor>
__host__ __device__ void describe(NormForward& op, Visitor& visit) {
  visit.size(op.norm.columns);
  visit.absent(op.norm.centered);
  visit.other(op.norm.weight);
  visit.activations(op.x);
  visit.activations(op.addend);
  visit.absent(op.bias);
  visit.activations(op.sum);
  visit.activations(op.out);
  visit.activations(op.sum_again);
}

template <class Visitor>
__host__ __device__ void describe(NormBackward& op, Visitor& visit) {
  visit.size(op.norm.columns);
  visit.absent(op.norm.centered);
  visit.other(op.norm.weight);
  visit.activations(op.sum);
  visit.activations(op.d_out);
  visit.activations(op.d_sum);
  visit.activations(op.d_x);
  visit.other(op.d_weight_slices);
  visit.absent(op.d_bias_slices);
}

// The mean of the chunks that term(index) gives, over a row that is aligned as `values` is.
template <class Row, class Term>
__device__ float row_mean(Array values, int64_t columns, Term term) {
  float sum = 0;
  Row::for_each_chunk(columns, [&](int64_t i) {
    const Chunk terms = term(i);
    for (int k = 0; k < kChunk; ++k) sum += values.aligned || i + k < columns ? terms[k] : 0;
  });
  return Row::sum(sum) / static_cast<float>(columns);
}

// A normalised row, before the weight is applied. A row past the last one has no columns.
template <class Row>
struct StandardRow {
  __device__ StandardRow(const Normalization& norm, Array row, int64_t row_columns)
      : values(row), columns(row_columns) {
    if (norm.centered) mean = mean_of(*this);
    const float variance = mean_of([this](int64_t i) {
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

  template <class Term>
  __device__ float mean_of(Term term) const {
    return row_mean<Row>(values, columns, term);
  }

  Array values;
  int64_t columns;
  float mean = 0;
  float factor = 1;
};

template <class Row>
__device__ void normalize_row(const NormForward& op) {
  const int64_t row = Row::item();
  const int64_t columns = row < op.norm.rows ? op.norm.columns : 0;
  const int64_t first = row * columns;
  const int64_t end = first + columns;
  if (op.addend.data != nullptr) {
    Row::for_each_chunk(columns, [&](int64_t i) {
      const Chunk sum = load(op.x, first + i, end) + load(op.addend, first + i, end);
      store(op.sum, first + i, end, sum);
      if (op.sum_again.data != nullptr) store(op.sum_again, first + i, end, sum);
    });
  }
  const StandardRow<Row> unit(op.norm, advance(op.addend.data != nullptr ? op.sum : op.x, first),
                              columns);
  Row::for_each_chunk(columns, [&](int64_t i) {
    Chunk out = unit(i) * load(op.norm.weight, i, columns);
    if (op.bias.data != nullptr) out = out + load(op.bias, i, columns);
    store(op.out, first + i, end, out);
  });
}

template <Format Promised = Format::kAny, class Row = WideRow>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 4))
    norm_forward_kernel(const NormForward given) {
  normalize_row<Row>(specialized<Promised>(given));
}

inline void norm_forward(const NormForward& op) {
  constexpr Format kUsual = Format::kAlignedBf16;
  const int64_t rows = op.norm.rows;
  if (!is_aligned_bf16(op))
    return launch(norm_forward_kernel<>, WideRow::blocks_for(rows), kThreads, op);
  if (op.norm.columns > kNarrowNorm)
    return launch(norm_forward_kernel<kUsual>, WideRow::blocks_for(rows), kThreads, op);
  launch(norm_forward_kernel<kUsual, NarrowRow>, NarrowRow::blocks_for(rows), kThreads, op);
}

// A thread's columns of one slice's row of sums. The first two chunks stay in registers, which
// covers every column up to a hidden size of 4,096.
template <class Row>
class SliceSum {
 public:
  // With 0 columns, the sums are not kept.
  __device__ SliceSum(Array slices, int64_t slice, int64_t columns)
      : row_(advance(slices, slice * columns)), columns_(slices.data != nullptr ? columns : 0) {}

  __device__ void add(int64_t i, const Chunk& term, bool first) {
    if (columns_ == 0) return;
    if (i < Row::kSpan) {
      low_ = low_ + term;
    } else if (i < 2 * Row::kSpan) {
      high_ = high_ + term;
    } else {
      store(row_, i, columns_, first ? term : load(row_, i, columns_) + term);
    }
  }

  __device__ void finish() const {
    const int64_t i = Row::offset();
    if (i < columns_) store(row_, i, columns_, low_);
    if (Row::kSpan + i < columns_) store(row_, Row::kSpan + i, columns_, high_);
  }

 private:
  Array row_;
  int64_t columns_;
  Chunk low_{};
  Chunk high_{};
};

__host__ __device__ inline int64_t slices_of(const NormBackward& op) {
  return (op.norm.rows + op.slice_rows - 1) / op.slice_rows;
}

template <Format Promised = Format::kAny, class Row = WideRow>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 3))
    norm_backward_kernel(const NormBackward given) {
  const NormBackward op = specialized<Promised>(given);
  const int64_t slice = Row::item();
  const int64_t slice_columns = slice < slices_of(op) ? op.norm.columns : 0;
  SliceSum<Row> d_weight(op.d_weight_slices, slice, slice_columns);
  SliceSum<Row> d_bias(op.d_bias_slices, slice, slice_columns);
  for (int64_t turn = 0; turn < op.slice_rows; ++turn) {
    const int64_t row = slice * op.slice_rows + turn;
    const int64_t columns = row < op.norm.rows ? op.norm.columns : 0;
    const int64_t first = row * columns;
    const int64_t end = first + columns;
    const StandardRow<Row> unit(op.norm, advance(op.sum, first), columns);
    const auto d_unit = [&](int64_t i) {
      return load(op.d_out, first + i, end) * load(op.norm.weight, i, columns);
    };
    const float along_unit = unit.mean_of([&](int64_t i) { return d_unit(i) * unit(i); });
    const float along_ones = op.norm.centered ? unit.mean_of(d_unit) : 0;
    Row::for_each_chunk(columns, [&](int64_t i) {
      const Chunk d_out = load(op.d_out, first + i, end);
      const Chunk u = unit(i);
      Chunk d_x = d_unit(i);
      for (int k = 0; k < kChunk; ++k)
        d_x[k] = (d_x[k] - along_ones - u[k] * along_unit) * unit.factor;
      if (op.d_sum.data != nullptr) d_x = d_x + load(op.d_sum, first + i, end);
      store(op.d_x, first + i, end, d_x);
      d_weight.add(i, d_out * u, turn == 0);
      d_bias.add(i, d_out, turn == 0);
    });
  }
  d_weight.finish();
  d_bias.finish();
}

// The form for an RMSNorm whose rows fit a block's registers, at `Chunks` for each thread. It reads
// a row's three arrays once and together, so it waits for memory once a row.
template <Format Promised, int Chunks>
__global__ void __launch_bounds__(kThreads, Chunks == 1 ? 4 : 3)
    norm_backward_kernel(const NormBackward given) {
  const NormBackward op = specialized<Promised>(given);
  const int64_t columns = op.norm.columns;
  const auto for_each_held = [&](auto body) {
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      if (const int64_t i = WideRow::offset() + c * WideRow::kSpan; i < columns) body(c, i);
    }
  };
  // An absent term is read from another array and dropped, so that no branch divides the loads.
  const bool has_d_sum = op.d_sum.data != nullptr;
  const Array d_sums = has_d_sum ? op.d_sum : op.d_out;
  const float share = 1 / static_cast<float>(columns);
  const int64_t begin = blockIdx.x * op.slice_rows;
  const int64_t end = begin + op.slice_rows < op.norm.rows ? begin + op.slice_rows : op.norm.rows;
  Chunk d_weight[Chunks] = {};
  for (int64_t first = begin * columns; first < end * columns; first += columns) {
    PackedChunk x[Chunks] = {};
    PackedChunk d_out[Chunks] = {};
    PackedChunk d_sum[Chunks] = {};
    float squares = 0;
    float along_x = 0;
    for_each_held([&](int c, int64_t i) {
      x[c] = load_packed(op.sum, first + i);
      d_out[c] = load_packed(op.d_out, first + i);
      d_sum[c] = load_packed(d_sums, first + i);
      const Chunk values = unpack(x[c]);
      const Chunk d_unit = unpack(d_out[c]) * load(op.norm.weight, i, columns);
      for (int k = 0; k < kChunk; ++k) {
        squares += values[k] * values[k];
        along_x += d_unit[k] * values[k];
      }
    });
    const float factor = rsqrtf(block_sum(squares) * share + op.norm.epsilon);
    const float along_unit = block_sum(along_x) * share * factor;
    for_each_held([&](int c, int64_t i) {
      const Chunk unit = unpack(x[c]) * factor;
      const Chunk d_scaled = unpack(d_out[c]);
      const Chunk d_x = (d_scaled * load(op.norm.weight, i, columns) + unit * -along_unit) * factor;
      d_weight[c] = d_weight[c] + d_scaled * unit;
      store(advance(op.d_x, first), i, columns, has_d_sum ? d_x + unpack(d_sum[c]) : d_x);
    });
  }
  if (op.d_weight_slices.data == nullptr) return;
  for_each_held([&](int c, int64_t i) {
    store(advance(op.d_weight_slices, blockIdx.x * columns), i, columns, d_weight[c]);
  });
}

inline void norm_backward(const NormBackward& op) {
  constexpr Format kUsual = Format::kAlignedBf16;
  const int64_t slices = slices_of(op);
  if (!is_aligned_bf16(op))
    return launch(norm_backward_kernel<>, WideRow::blocks_for(slices), kThreads, op);
  if (op.norm.columns <= kNarrowNorm)
    return launch(norm_backward_kernel<kUsual, NarrowRow>, NarrowRow::blocks_for(slices), kThreads,
                  op);
  void (*kernel)(NormBackward) = norm_backward_kernel<kUsual>;
  if (op.norm.columns <= 2 * WideRow::kSpan) kernel = norm_backward_kernel<kUsual, 2>;
  if (op.norm.columns <= WideRow::kSpan) kernel = norm_backward_kernel<kUsual, 1>;
  launch(kernel, WideRow::blocks_for(slices), kThreads, op);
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
