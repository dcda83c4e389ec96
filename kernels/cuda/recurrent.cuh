// CUDA kernels for the short convolution, and for the unfused delta rule.
#pragma once

#include "kernels/cuda/elementwise.cuh"
#include "kernels/recurrent/ops.h"

namespace zerotrain::cuda {

template <class Visitor>
__host__ __device__ void describe(ShortConvolution& op, Visitor& visit) {
  visit.size(op.channels);
  visit.size(op.x_stride);
  visit.activations(op.weight);
  visit.activations(op.x);
  visit.activations(op.out);
  visit.activations(op.d_out);
  visit.activations(op.bias);
}

template <class Visitor>
__host__ __device__ void describe(ShortConvolutionBackward& op, Visitor& visit) {
  describe(op.forward, visit);
  visit.activations(op.d_x);
  visit.other(op.d_weight_slices);
}

// The specialised kernels are for the convolution of the published models, whose loops they unroll.
constexpr int64_t kUsualKernelSize = 4;

inline bool is_usual(const ShortConvolution& op) {
  return op.kernel_size == kUsualKernelSize && op.function == Activation::kSilu;
}

template <Format Promised>
__device__ ShortConvolution usual(ShortConvolution op) {
  if constexpr (Promised == Format::kAlignedBf16) {
    op.kernel_size = kUsualKernelSize;
    op.function = Activation::kSilu;
  }
  return op;
}

// A block takes this many tokens of the same channels, which it then finds in its cache.
constexpr int kConvolvedTokens = 8;

__host__ __device__ inline unsigned blocks_across(const ShortConvolution& op) {
  return static_cast<unsigned>((op.channels + kBlockSpan - 1) / kBlockSpan);
}

inline unsigned blocks_for(const ShortConvolution& op, int64_t rows) {
  return static_cast<unsigned>((rows + kConvolvedTokens - 1) / kConvolvedTokens) *
         blocks_across(op);
}

// Calls body(row, channel) for this thread's chunks.
template <class Body>
__device__ void for_each_convolved_chunk(const ShortConvolution& op, int64_t rows, Body body) {
  const int64_t first = int64_t{blockIdx.x / blocks_across(op)} * kConvolvedTokens;
  const int64_t channel = blockIdx.x % blocks_across(op) * kBlockSpan + threadIdx.x * kChunk;
  if (channel >= op.channels) return;
#pragma unroll 1
  for (int64_t row = first; row < first + kConvolvedTokens && row < rows; ++row) body(row, channel);
}

__device__ inline Chunk channels_of(const ShortConvolution& op, Array rows, int64_t row,
                                    int64_t i) {
  return load(advance(rows, row * op.channels), i, op.channels);
}

__device__ inline Chunk input_of(const ShortConvolution& op, int64_t token, int64_t i) {
  return load(advance(op.x, token * op.x_stride), i, op.channels);
}

// Terms are loaded whether or not they count, so that no load waits for a position.
__device__ inline void add_if(bool counts, Chunk& sum, const Chunk& a, const Chunk& b) {
  for (int k = 0; k < kChunk; ++k) sum[k] = counts ? sum[k] + a[k] * b[k] : sum[k];
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 4))
    convolve_kernel(const ShortConvolution given) {
  const ShortConvolution op = usual<Promised>(specialized<Promised>(given));
  for_each_convolved_chunk(op, op.tokens, [&](int64_t token, int64_t i) {
    const int64_t position = op.positions[token];
    Chunk sum = op.bias.data != nullptr ? channels_of(op, op.bias, 0, i) : Chunk{};
    for (int64_t back = 0; back < op.kernel_size; ++back) {
      const bool exists = back <= token;
      add_if(exists & (back <= position), sum, input_of(op, exists ? token - back : 0, i),
             channels_of(op, op.weight, op.kernel_size - 1 - back, i));
    }
    if (op.d_out.data == nullptr) {
      for (int k = 0; k < kChunk; ++k) sum[k] *= gate_of(sum[k], op.function).value;
    } else {
      const Chunk d_out = channels_of(op, op.d_out, token, i);
      for (int k = 0; k < kChunk; ++k) {
        const Gate gate = gate_of(sum[k], op.function);
        sum[k] = d_out[k] * (gate.value + sum[k] * gate.slope);
      }
    }
    store(advance(op.out, token * op.channels), i, op.channels, sum);
  });
}

inline void convolve(const ShortConvolution& op) {
  launch(is_usual(op) && is_aligned_bf16(op) ? convolve_kernel<Format::kAlignedBf16>
                                             : convolve_kernel<>,
         blocks_for(op, op.tokens), kThreads, op);
}

__host__ __device__ inline int64_t slices_of(const ShortConvolutionBackward& op) {
  return (op.forward.tokens + op.slice_tokens - 1) / op.slice_tokens;
}

template <Format Promised = Format::kAny>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 4))
    convolve_backward_kernel(const ShortConvolutionBackward given) {
  const ShortConvolutionBackward backward = specialized<Promised>(given);
  const ShortConvolution op = usual<Promised>(backward.forward);
  for_each_convolved_chunk(op, op.tokens, [&](int64_t token, int64_t i) {
    Chunk sum{};
    for (int64_t ahead = 0; ahead < op.kernel_size; ++ahead) {
      const bool exists = token + ahead < op.tokens;
      const int64_t later = exists ? token + ahead : token;
      add_if(exists & (ahead <= op.positions[later]), sum, channels_of(op, op.out, later, i),
             channels_of(op, op.weight, op.kernel_size - 1 - ahead, i));
    }
    store(advance(backward.d_x, token * op.channels), i, op.channels, sum);
  });
  if (backward.d_weight_slices.data == nullptr) return;
  for_each_chunk_of_rows(
      slices_of(backward) * op.kernel_size, op.channels, [&](int64_t row, int64_t i) {
        const int64_t first = row / op.kernel_size * backward.slice_tokens;
        const int64_t back = op.kernel_size - 1 - row % op.kernel_size;
        const int64_t end = first + backward.slice_tokens;
        Chunk sum{};
#pragma unroll 1
        for (int64_t token = first > back ? first : back; token < end && token < op.tokens;
             ++token) {
          add_if(back <= op.positions[token], sum, channels_of(op, op.out, token, i),
                 input_of(op, token - back, i));
        }
        store(advance(backward.d_weight_slices, row * op.channels), i, op.channels, sum);
      });
}

inline void convolve_backward(const ShortConvolutionBackward& op) {
  launch(is_usual(op.forward) && is_aligned_bf16(op)
             ? convolve_backward_kernel<Format::kAlignedBf16>
             : convolve_backward_kernel<>,
         blocks_for(op.forward, op.forward.tokens), kThreads, op);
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
