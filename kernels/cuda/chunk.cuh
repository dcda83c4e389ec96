// How CUDA kernels reach memory: a thread moves eight elements at a time, in 16-byte accesses where
// the address allows, and computes on them in fp32.
#pragma once

#include <cstdint>

#include "kernels/cuda/platform.cuh"
#include "kernels/ops.h"

namespace zerotrain::cuda {

constexpr int kChunk = 8;

struct Chunk {
  float values[kChunk];

  __device__ float& operator[](int lane) { return values[lane]; }
  __device__ float operator[](int lane) const { return values[lane]; }
};

__device__ inline Chunk operator*(Chunk a, const Chunk& b) {
  for (int k = 0; k < kChunk; ++k) a[k] *= b[k];
  return a;
}

__device__ inline Chunk operator*(Chunk a, float factor) {
  for (int k = 0; k < kChunk; ++k) a[k] *= factor;
  return a;
}

__device__ inline Chunk operator+(Chunk a, const Chunk& b) {
  for (int k = 0; k < kChunk; ++k) a[k] += b[k];
  return a;
}

// One hardware instruction and a multiplication, where expf takes about ten.
__device__ inline float fast_exp(float x) { return exp2f(x * 1.44269504F); }

__device__ inline char* address_of(Array array, int64_t index) {
  return static_cast<char*>(array.data) + index * (array.dtype == DType::kFp32 ? 4 : 2);
}

__device__ inline Array advance(Array array, int64_t elements) {
  array.data = address_of(array, elements);
  return array;
}

// Converts the low 16 bits of `bits` to a float.
__device__ inline float widen(unsigned bits, DType dtype) {
  return dtype == DType::kBf16 ? __uint_as_float(bits << 16)
                               : __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

__device__ inline unsigned narrow(float value, DType dtype) {
  return dtype == DType::kBf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                               : __half_as_ushort(__float2half_rn(value));
}

__device__ inline float load_one(Array array, int64_t index) {
  if (array.dtype == DType::kFp32) return static_cast<const float*>(array.data)[index];
  return widen(static_cast<const uint16_t*>(array.data)[index], array.dtype);
}

__device__ inline void store_one(Array array, int64_t index, float value) {
  if (array.dtype == DType::kFp32) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<uint16_t*>(array.data)[index] = static_cast<uint16_t>(narrow(value, array.dtype));
  }
}

__device__ inline bool is_complete_and_aligned(Array array, int64_t index, int64_t end) {
  return array.aligned ||
         (index + kChunk <= end && reinterpret_cast<uintptr_t>(address_of(array, index)) % 16 == 0);
}

// A chunk in 16 bits, which takes half the registers.
using PackedChunk = uint4;

// The chunk must be complete and aligned.
__device__ inline PackedChunk load_packed(Array array, int64_t index) {
  return *reinterpret_cast<const PackedChunk*>(address_of(array, index));
}

__device__ inline Chunk unpack(PackedChunk pairs, DType type = DType::kBf16) {
  return {{widen(pairs.x, type), widen(pairs.x >> 16, type), widen(pairs.y, type),
           widen(pairs.y >> 16, type), widen(pairs.z, type), widen(pairs.z >> 16, type),
           widen(pairs.w, type), widen(pairs.w >> 16, type)}};
}

__device__ inline PackedChunk pack(const Chunk& chunk, DType type = DType::kBf16) {
  const auto pair = [&](int k) {
    return narrow(chunk[k], type) | narrow(chunk[k + 1], type) << 16;
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// The chunk at `index`, with `filler` for elements from `end` on.
__device__ inline Chunk load(Array array, int64_t index, int64_t end, float filler = 0) {
  const char* address = address_of(array, index);
  if (!is_complete_and_aligned(array, index, end)) {
    Chunk chunk;
    for (int k = 0; k < kChunk; ++k)
      chunk[k] = index + k < end ? load_one(array, index + k) : filler;
    return chunk;
  }
  if (array.dtype == DType::kFp32) {
    const float4 a = reinterpret_cast<const float4*>(address)[0];
    const float4 b = reinterpret_cast<const float4*>(address)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  return unpack(load_packed(array, index), array.dtype);
}

__device__ inline void store(Array array, int64_t index, int64_t end, const Chunk& chunk) {
  char* address = address_of(array, index);
  if (!is_complete_and_aligned(array, index, end)) {
    for (int k = 0; k < kChunk; ++k) {
      if (index + k < end) store_one(array, index + k, chunk[k]);
    }
  } else if (array.dtype == DType::kFp32) {
    reinterpret_cast<float4*>(address)[0] = {chunk[0], chunk[1], chunk[2], chunk[3]};
    reinterpret_cast<float4*>(address)[1] = {chunk[4], chunk[5], chunk[6], chunk[7]};
  } else {
    *reinterpret_cast<PackedChunk*>(address) = pack(chunk, array.dtype);
  }
}

}  // namespace zerotrain::cuda
