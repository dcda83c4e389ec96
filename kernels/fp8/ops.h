// The fused operations of FP8 matmuls, which only GPUs have. Their matrices are in bf16 and start
// on 16 bytes, and their rows are a multiple of kFp8Alignment long.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// The inner size of an FP8 matmul, and its result's columns, must be multiples of this.
constexpr int64_t kFp8Alignment = 16;
// The format is e4m3.
constexpr float kGreatestFp8 = 448;
constexpr float kLeastNormalFp8 = 0x1p-6F;
// The product of two scales is still a normal float.
constexpr float kLeastFp8Scale = 0x1p-60F;

// A matrix in FP8, whose elements are their codes' values times their row's scale. The scale is the
// least power of two that lets the row fit. It is infinite if an element is not finite.
struct Fp8Output {
  uint8_t* codes = nullptr;
  Array scales;  // fp32
};

struct QuantizeRows {
  int64_t rows = 0;
  int64_t columns = 0;
  Array x;
  Fp8Output out;
};

// An RMSNorm that also quantises its result.
struct NormToFp8 {
  NormForward forward;
  Fp8Output out;
};

// A gated activation whose result is rounded to bf16, and then stored only in FP8.
struct ActivationToFp8 {
  ActivationForward forward;  // its `out` is absent
  Fp8Output out;
};

// Its backward, which stores the input's gradient in the same way.
struct ActivationBackwardToFp8 {
  ActivationForward forward;  // its `out` holds the output's gradient
  Fp8Output d_x;
};

// How much of a scale's exponent applies. The two halves add up to the whole.
enum class ScaleShare : uint8_t { kWhole, kLowerHalf, kUpperHalf };

// An FP8 matmul sums along its operands' rows, where the scale must not vary. So this transposes
// the codes and brings them to the greatest of the scales. That is exact, except that what falls
// below the least normal number becomes 0.
struct TransposeFp8 {
  int64_t rows = 0;
  int64_t columns = 0;
  const uint8_t* codes = nullptr;
  Array scales;    // a power of two for each row
  Array greatest;  // the greatest of them
  ScaleShare share = ScaleShare::kWhole;
  Fp8Output out;  // [columns, rows], with zeros up to a multiple of kFp8Alignment
};

}  // namespace zerotrain
