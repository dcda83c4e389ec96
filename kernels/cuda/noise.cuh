// Stochastic rounding and dropout for the CUDA kernels.
#pragma once

#include "kernels/cuda/grid.cuh"

namespace zerotrain::cuda {

__device__ inline unsigned scramble(unsigned bits) {
  bits = (bits ^ bits >> 16) * kScrambleFirst;
  bits = (bits ^ bits >> 15) * kScrambleSecond;
  return bits ^ bits >> 16;
}

__device__ inline float add_noise_and_truncate(float exact, unsigned noise, unsigned below) {
  const unsigned bits = __float_as_uint(exact);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return is_nan ? exact : __uint_as_float((bits + (noise & below)) & ~below);
}

// Rounds to one of the two nearest values that `target` can hold. The low half of `noise` chooses
// which.
__device__ inline float round_stochastically(Array target, float value, unsigned noise) {
  if (target.dtype == DType::kBf16) return add_noise_and_truncate(value, noise, kBelowBf16);
  if (target.dtype != DType::kFp16) return value;
  // Subnormal numbers have the same spacing as the least normal ones, so they are lifted into that
  // range for rounding.
  const float lift = fabsf(value) < kLeastNormalFp16 ? copysignf(kLeastNormalFp16, value) : 0;
  return add_noise_and_truncate(value + lift, noise, kBelowFp16) - lift;
}

__global__ void __launch_bounds__(kThreads) drop_elements_kernel(const DropElements op) {
  const DropoutMask mask = op.mask;
  for_each_chunk_of_rows(op.rows, op.columns, [&](int64_t row, int64_t i) {
    const unsigned of_row = scramble(static_cast<unsigned>(mask.row_keys[row]) ^ mask.key);
    Chunk x = load(advance(op.x, row * op.columns), i, op.columns);
    for (int k = 0; k < kChunk; ++k) {
      const unsigned noise = scramble(of_row ^ static_cast<unsigned>(mask.first + i + k));
      x[k] *= noise < mask.threshold ? 0 : mask.scale;
    }
    store(advance(op.out, row * op.columns), i, op.columns, x);
  });
}

inline void drop_elements(const DropElements& op) {
  launch(drop_elements_kernel, blocks_for(op.rows * op.columns), kThreads, op);
}

}  // namespace zerotrain::cuda
