// CUDA kernels for Gated DeltaNet.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/delta/ops.h"

namespace zerotrain::cuda {

__device__ inline Chunk channels_of(const ShortConvolution& op, Array rows, int64_t row,
                                    int64_t i) {
  return load(advance(rows, row * op.channels), i, op.channels);
}

__device__ inline bool reaches(const ShortConvolution& op, int64_t token, int64_t back) {
  return token < op.tokens && back <= token && back <= op.positions[token];
}

__global__ void __launch_bounds__(kThreads) convolve_kernel(const ShortConvolution op) {
  for_each_chunk_of_rows(op.tokens, op.channels, [&](int64_t token, int64_t i) {
    Chunk sum{};
    for (int64_t back = 0; back < op.kernel_size && reaches(op, token, back); ++back) {
      sum = sum + channels_of(op, op.x, token - back, i) *
                      channels_of(op, op.weight, op.kernel_size - 1 - back, i);
    }
    store(advance(op.out, token * op.channels), i, op.channels, sum);
  });
}

inline void convolve(const ShortConvolution& op) {
  launch(convolve_kernel, blocks_for(op.tokens * op.channels), kThreads, op);
}

__host__ __device__ inline int64_t slices_of(const ShortConvolutionBackward& op) {
  return (op.forward.tokens + op.slice_tokens - 1) / op.slice_tokens;
}

__global__ void __launch_bounds__(kThreads, 1)
    convolve_backward_kernel(const ShortConvolutionBackward backward) {
  const ShortConvolution op = backward.forward;
  for_each_chunk_of_rows(op.tokens, op.channels, [&](int64_t token, int64_t i) {
    Chunk sum{};
    for (int64_t ahead = 0; ahead < op.kernel_size; ++ahead) {
      if (!reaches(op, token + ahead, ahead)) continue;
      sum = sum + channels_of(op, op.out, token + ahead, i) *
                      channels_of(op, op.weight, op.kernel_size - 1 - ahead, i);
    }
    store(advance(backward.d_x, token * op.channels), i, op.channels, sum);
  });
  if (backward.d_weight_slices.data == nullptr) return;
  for_each_chunk_of_rows(
      slices_of(backward) * op.kernel_size, op.channels, [&](int64_t row, int64_t i) {
        const int64_t first = row / op.kernel_size * backward.slice_tokens;
        const int64_t back = op.kernel_size - 1 - row % op.kernel_size;
        Chunk sum{};
        for (int64_t token = first; token < first + backward.slice_tokens; ++token) {
          if (reaches(op, token, back))
            sum = sum + channels_of(op, op.out, token, i) * channels_of(op, op.x, token - back, i);
        }
        store(advance(backward.d_weight_slices, row * op.channels), i, op.channels, sum);
      });
}

inline void convolve_backward(const ShortConvolutionBackward& op) {
  launch(convolve_backward_kernel, blocks_for(op.forward.tokens * op.forward.channels), kThreads,
         op);
}

// Each thread takes a column, whose elements follow from those above them.
__global__ void __launch_bounds__(kThreads) invert_triangles_kernel(const InvertTriangles op) {
  for_each_chunk_of_rows(op.count * op.size, 1, [&](int64_t index, int64_t /*column*/) {
    const int64_t first = index / op.size * op.size * op.size;
    const int64_t column = index % op.size;
    const float* factors = static_cast<const float*>(op.triangles.data) + first;
    float* out = static_cast<float*>(op.out.data) + first + column;
    for (int64_t row = 0; row < op.size; ++row) {
      float sum = row == column ? 1.0F : 0.0F;
      for (int64_t before = 0; before < row; ++before)
        sum -= factors[row * op.size + before] * out[before * op.size];
      out[row * op.size] = sum;
    }
  });
}

inline void invert_triangles(const InvertTriangles& op) {
  launch(invert_triangles_kernel, blocks_for(op.count * op.size * kChunk), kThreads, op);
}

}  // namespace zerotrain::cuda
