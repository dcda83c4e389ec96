// A register of floats, as wide as the instruction set being compiled for.
//
// Everything in cpu/ lives in that instruction set's namespace and avoids the standard library's
// templates: the linker keeps one copy of an inline function, and might keep the AVX-512 one.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

#include "kernels/ops.h"

namespace zerotrain::ZEROTRAIN_ISA {

#ifdef __AVX512F__
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T larger(T a, T b) {
  return a > b ? a : b;
}

template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

inline Floats splat(float value) { return value - Floats{}; }

inline Words widen(Shorts bits) {
#ifdef __AVX512F__
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(bits)));
#elif defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

// The words must be below 2^31.
inline Floats to_floats(Words words) {
  return __builtin_convertvector(bits_as<Ints>(words), Floats);
}

inline Floats from_bytes(const uint8_t* source) {
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof bytes);
#ifdef __AVX512F__
  return to_floats(bits_as<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, bits_as<__m128i>(bytes))));
#elif defined(__AVX2__)
  return to_floats(
      bits_as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(bytes)))));
#else
  return __builtin_convertvector(bytes, Floats);
#endif
}

// Stores the integer parts of values from 0 up to 256.
inline void store_bytes(uint8_t* target, Floats values) {
  const Ints whole = __builtin_convertvector(values, Ints);
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto wide = bits_as<__m256i>(whole);
  const __m128i shorts =
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
#else
  const Bytes bytes = __builtin_convertvector(whole, Bytes);
#endif
  std::memcpy(target, &bytes, sizeof bytes);
}

inline Floats from_bf16(Shorts bits) { return bits_as<Floats>(widen(bits) << 16); }

// Rounds to nearest, ties to even.
inline Shorts to_bf16(Floats values) {
#ifdef __AVX512BF16__
  return bits_as<Shorts>(_mm512_cvtneps_pbh(values));
#else
  const auto bits = bits_as<Words>(values);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector((bits & 0x7FFFFFFF) > 0x7F800000 ? Words{} + 0x7FC0 : rounded,
                                 Shorts);
#endif
}

#ifdef __AVX512F__
inline Floats from_fp16(Shorts bits) {
  return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(bits));
}
inline Shorts to_fp16(Floats values) {
  return bits_as<Shorts>(_mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
inline Floats from_fp16(Shorts bits) { return _mm256_cvtph_ps(bits_as<__m128i>(bits)); }
inline Shorts to_fp16(Floats values) {
  return bits_as<Shorts>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#else
using Halves = _Float16 __attribute__((vector_size(2 * kLanes)));
inline Floats from_fp16(Shorts bits) {
  return __builtin_convertvector(bits_as<Halves>(bits), Floats);
}
inline Shorts to_fp16(Floats values) {
  return bits_as<Shorts>(__builtin_convertvector(values, Halves));
}
#endif

inline Array advance(Array array, int64_t elements) {
  array.data = static_cast<char*>(array.data) + elements * size_of(array.dtype);
  return array;
}

// Loads elements [index, index + count), with zero in the lanes past them. The branch on the type
// always goes one way, so it costs less than a copy of every kernel for every type would.
[[gnu::always_inline]] inline Floats load(Array array, int64_t index, int64_t count = kLanes) {
  if (array.dtype == DType::kFp32) {
    Floats values{};
    std::memcpy(&values, static_cast<const float*>(array.data) + index, 4 * count);
    return values;
  }
  Shorts bits{};
  std::memcpy(&bits, static_cast<const uint16_t*>(array.data) + index, 2 * count);
  return array.dtype == DType::kBf16 ? from_bf16(bits) : from_fp16(bits);
}

[[gnu::always_inline]] inline void store(Array array, int64_t index, Floats values,
                                         int64_t count = kLanes) {
  if (array.dtype == DType::kFp32) {
    std::memcpy(static_cast<float*>(array.data) + index, &values, 4 * count);
    return;
  }
  const Shorts bits = array.dtype == DType::kBf16 ? to_bf16(values) : to_fp16(values);
  std::memcpy(static_cast<uint16_t*>(array.data) + index, &bits, 2 * count);
}

// Calls body(index, count) along [begin, end). The count is a constant, except in the last call.
template <class Body>
[[gnu::flatten]] void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t index = begin;
  for (; index + kLanes <= end; index += kLanes) body(index, kLanes);
  if (index < end) body(index, end - index);
}

inline Words lane_numbers() {
  Words lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// `values`, with `filler` in the lanes from `count` on.
inline Floats first_lanes(Floats values, int64_t count, float filler) {
  const Words lanes = lane_numbers();
  return count >= kLanes                                            ? values
         : lanes < static_cast<uint32_t>(larger<int64_t>(count, 0)) ? values
                                                                    : splat(filler);
}

inline float sum_of_lanes(Floats values) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
  }
  return values[0];
}

inline float max_of_lanes(Floats values) {
  float most = values[0];
  for (int lane = 1; lane < kLanes; ++lane) most = larger<float>(values[lane], most);
  return most;
}

inline bool any_lane(Ints mask) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask(bits_as<__m512i>(mask), bits_as<__m512i>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bits_as<Floats>(mask)) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

inline Floats sqrt(Floats values) {
#ifdef __AVX512F__
  return _mm512_maskz_sqrt_ps(0xFFFF, values);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(values);
#else
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
#endif
}

// The relative error is within 2e-7. The result is 0 below -87, saturates above 88, and keeps NaN.
template <class Real, class Bits>
[[gnu::always_inline]] inline Real exp_of(Real x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Real clamped = x > 88.0F ? Real{} + 88.0F : x;
  const Real shifted = clamped * 1.44269504F + kRounder;
  const Real n = shifted - kRounder;
  // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const Real r = clamped - n * 0.693359375F + n * 2.12194440e-4F;
  const Real series =
      1.0F + r * (1.0F + r * (0.5F + r * (1.0F / 6 +
                                          r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  const auto power_of_two = bits_as<Real>((bits_as<Bits>(shifted) + 127) << 23);
  return x < -87.0F ? Real{} : series * power_of_two;
}

inline Floats exp(Floats x) { return exp_of<Floats, Words>(x); }

}  // namespace zerotrain::ZEROTRAIN_ISA
