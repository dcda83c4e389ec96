// CUDA kernels for losses, with a block for each row.
#pragma once

#include <cfloat>

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/specialization.cuh"

namespace zerotrain::cuda {

template <class Visitor>
__host__ __device__ void describe(LogSumExp& op, Visitor& visit) {
  visit.size(op.columns);
  visit.activations(op.logits);
}

__device__ inline void to_softmax_gradient(Array logits, int64_t columns, float row_log_sum_exp,
                                           int64_t target, float scale) {
  for_each_chunk_of_block(columns, [&](int64_t i) {
    Chunk x = load(logits, i, columns);
    const int hot = target >= i && target < i + kChunk ? static_cast<int>(target - i) : -1;
    for (int k = 0; k < kChunk; ++k)
      x[k] = scale * (fast_exp(x[k] - row_log_sum_exp) - (k == hot ? 1.0F : 0.0F));
    store(logits, i, columns, x);
  });
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads) log_sum_exp_kernel(const LogSumExp given) {
  const LogSumExp op = specialized<Promised>(given);
  const int64_t row = blockIdx.x;
  const Array logits = advance(op.logits, row * op.columns);

  // One pass: the sum is rescaled whenever the running maximum rises. The start is finite so that
  // a thread with no elements contributes 0, not NaN.
  float most = -FLT_MAX;
  float sum = 0;
  for_each_chunk_of_block(op.columns, [&](int64_t i) {
    const Chunk x = load(logits, i, op.columns, -INFINITY);
    const float before = most;
    for (int k = 0; k < kChunk; ++k) most = fmaxf(most, x[k]);
    sum *= fast_exp(before - most);
    for (int k = 0; k < kChunk; ++k) sum += fast_exp(x[k] - most);
  });
  const float shift = block_max(most);
  const float row_log_sum_exp = shift + logf(block_sum(sum * expf(most - shift)));

  const int64_t target = op.targets[row];
  if (threadIdx.x == 0) {
    op.log_sum_exps[row] = row_log_sum_exp;
    op.target_logits[row] = target >= 0 && target < op.columns ? load_one(logits, target) : 0;
  }
  if (!op.writes_gradient) return;
  __syncthreads();  // the target's logit has been read
  to_softmax_gradient(logits, op.columns, row_log_sum_exp, target, op.scale);
}

inline void log_sum_exp(const LogSumExp& op) {
  launch(is_aligned_bf16(op) ? log_sum_exp_kernel<Format::kAlignedBf16> : log_sum_exp_kernel<>,
         static_cast<unsigned>(op.rows), kThreads, op);
}

__global__ void __launch_bounds__(kThreads) softmax_gradient_kernel(const SoftmaxGradient op) {
  const int64_t row = blockIdx.x;
  to_softmax_gradient(advance(op.logits, row * op.columns), op.columns, op.log_sum_exps[row],
                      op.targets[row],
                      op.row_scales != nullptr ? op.scale * op.row_scales[row] : op.scale);
}

inline void softmax_gradient(const SoftmaxGradient& op) {
  launch(softmax_gradient_kernel, static_cast<unsigned>(op.rows), kThreads, op);
}

__global__ void __launch_bounds__(kThreads) divergence_kernel(const Divergence op) {
  const int64_t row = blockIdx.x;
  const Array logits = advance(op.student, row * op.student_stride);
  const Array theirs = advance(op.teacher, row * op.teacher_stride);
  const float own_shift = op.student_log_sum_exps[row];
  const float their_shift = op.teacher_log_sum_exps[row];
  float sum = 0;
  if (op.sums_are_given) {
    sum = op.sums[row];
  } else {
    // Past the last column both log-probabilities are 0, which adds nothing.
    for_each_chunk_of_block(op.columns, [&](int64_t i) {
      const Chunk x = load(logits, i, op.columns, own_shift);
      const Chunk y = load(theirs, i, op.columns, their_shift);
      for (int k = 0; k < kChunk; ++k) {
        const float student = x[k] - own_shift;
        const float teacher = y[k] - their_shift;
        sum += (op.reverse ? fast_exp(student) : -fast_exp(teacher)) * (student - teacher);
      }
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) op.sums[row] = sum;
  }
  if (!op.writes_gradient) return;
  for_each_chunk_of_block(op.columns, [&](int64_t i) {
    Chunk x = load(logits, i, op.columns);
    const Chunk y = load(theirs, i, op.columns);
    for (int k = 0; k < kChunk; ++k) {
      const float student = x[k] - own_shift;
      const float teacher = y[k] - their_shift;
      x[k] = op.scale * (op.reverse ? fast_exp(student) * (student - teacher - sum)
                                    : fast_exp(student) - fast_exp(teacher));
    }
    store(logits, i, op.columns, x);
  });
}

inline void divergence(const Divergence& op) {
  launch(divergence_kernel, static_cast<unsigned>(op.rows), kThreads, op);
}

}  // namespace zerotrain::cuda
