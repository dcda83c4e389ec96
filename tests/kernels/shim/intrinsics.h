// CUDA's qualifiers, vector types and arithmetic, on the host.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <bit>
#include <cmath>
#include <cstdint>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): these are CUDA's names
#define __global__ inline
#define __host__
#define __device__
#define __launch_bounds__(...)

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

// Each digit of `selector` picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

// Only one thread runs at a time.
template <class Number>
Number atomicAdd(Number* total, Number term) {
  const Number before = *total;
  *total += term;
  return before;
}

inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline c10::Half __ushort_as_half(uint16_t bits) { return {bits, c10::Half::from_bits()}; }
inline float __half2float(c10::Half value) { return value; }
inline c10::Half __float2half_rn(float value) { return value; }
inline uint16_t __half_as_ushort(c10::Half value) { return value.x; }
inline c10::BFloat16 __float2bfloat16_rn(float value) { return value; }
inline uint16_t __bfloat16_as_ushort(c10::BFloat16 value) { return value.x; }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
