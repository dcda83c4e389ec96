// How CUDA kernels divide work among threads, and combine their results.
#pragma once

#include "kernels/cuda/chunk.cuh"

namespace zerotrain::cuda {

constexpr int64_t kBlockSpan = int64_t{kThreads} * kChunk;

// The grid size for `for_each_chunk_of_grid`. kMostBlocks blocks fill any current GPU several
// times.
inline unsigned blocks_for(int64_t count) {
  constexpr int64_t kMostBlocks = 4096;
  const int64_t blocks = (count + kBlockSpan - 1) / kBlockSpan;
  return static_cast<unsigned>(blocks < kMostBlocks ? blocks : kMostBlocks);
}

// Calls body(index) for this thread's share of [0, count), when the whole grid shares it.
template <class Body>
__device__ void for_each_chunk_of_grid(int64_t count, Body body) {
  const int64_t first = blockIdx.x * kBlockSpan + int64_t{threadIdx.x} * kChunk;
  for (int64_t index = first; index < count; index += gridDim.x * kBlockSpan) body(index);
}

// Calls body(index) for this thread's share of [0, count), when one block shares the range.
template <class Body>
__device__ void for_each_chunk_of_block(int64_t count, Body body) {
  for (int64_t index = int64_t{threadIdx.x} * kChunk; index < count; index += kBlockSpan)
    body(index);
}

// Calls body(row, column) for this thread's share of a matrix's chunks. No chunk spans two rows.
template <class Body>
__device__ void for_each_chunk_of_rows(int64_t rows, int64_t columns, Body body) {
  const int64_t width = (columns + kChunk - 1) / kChunk * kChunk;
  for_each_chunk_of_grid(rows * width, [&](int64_t i) { body(i / width, i % width); });
}

// Reduces `value` over the block. Every thread of the block must call it, and gets the result.
template <class Combine>
__device__ float block_reduce(float value, Combine combine) {
  __shared__ float of_warp[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  }
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

__device__ inline float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

__device__ inline float block_max(float value) {
  return block_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

// Neighbouring threads that share a row: either the whole block, or a part of a warp.
template <int Threads>
struct Team {
  static constexpr bool kIsBlock = Threads >= kThreads;
  static constexpr int kSize = kIsBlock ? kThreads : Threads;
  static constexpr int64_t kSpan = int64_t{kSize} * kChunk;
  static constexpr int64_t kPerBlock = kThreads / kSize;

  // The grid size that gives each of `count` items a team.
  static unsigned blocks_for(int64_t count) {
    return static_cast<unsigned>((count + kPerBlock - 1) / kPerBlock);
  }

  // This team's item. In the last block it may be past the count, and the team must still call
  // `sum` as often as the others of its warp.
  __device__ static int64_t item() { return blockIdx.x * kPerBlock + threadIdx.x / kSize; }

  // Where this thread's first chunk of a row starts.
  __device__ static int64_t offset() { return int64_t{threadIdx.x % kSize} * kChunk; }

  // Calls body(index) for this thread's share of a row's chunks.
  template <class Body>
  __device__ static void for_each_chunk(int64_t columns, Body body) {
    for (int64_t index = offset(); index < columns; index += kSpan) body(index);
  }

  // Every thread of the team gets the sum.
  __device__ static float sum(float value) {
    for (int distance = kIsBlock ? 0 : kSize / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(0xFFFFFFFFU, value, distance);
    return kIsBlock ? block_sum(value) : value;
  }

  __device__ static float max(float value) {
    for (int distance = kIsBlock ? 0 : kSize / 2; distance > 0; distance /= 2)
      value = fmaxf(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
    return kIsBlock ? block_max(value) : value;
  }
};

}  // namespace zerotrain::cuda
