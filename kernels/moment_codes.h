// An optimizer's moments in 8 bits. This header needs no LibTorch.
//
// Each block of 64 values has a scale, which is its largest magnitude. A first moment's code is
// proportional to the square root of its share of the scale, and a second moment's to the fourth
// root. So the large values are 1.6% apart, and gradients that differ 10,000-fold can share a
// block.
//
// An update changes a second moment by far less than that, so it must round stochastically.
#pragma once

#include "kernels/device_code.h"
#include "kernels/ops.h"

namespace zerotrain {

constexpr int kMomentBlock = 64;

// All zero bytes stand for zeros. So do the codes past an array's end.
struct MomentBlock {
  uint8_t codes[kMomentBlock];
  float scale;
};

// The blocks are kept in arrays of 32-bit words.
constexpr int64_t kWordsInAMomentBlock = sizeof(MomentBlock) / sizeof(float);

constexpr int64_t moment_words(int64_t values) {
  return (values + kMomentBlock - 1) / kMomentBlock * kWordsInAMomentBlock;
}

enum class Moment : uint8_t { kFirst, kSecond };

// Every code's value is then a normal float.
constexpr float kLeastMomentScale = 0x1p-90F;
// With no more bits of noise, the error of fp32 cannot move a value that is on a code off it. So a
// block's largest value keeps the largest code, and decoding and encoding again changes nothing.
constexpr uint32_t kMomentNoiseLevels = 1 << 12;

// `Real` is a float or a vector of floats.
template <Moment Kind>
struct MomentCodec {
  static constexpr bool kIsSigned = Kind == Moment::kFirst;
  static constexpr float kZero = kIsSigned ? 128 : 0;
  static constexpr float kLevels = 255 - kZero;
  static_assert(kLevels * (1 / kLevels) == 1);

  template <class Real>
  ZEROTRAIN_DEVICE static Real magnitude(Real value) {
    if constexpr (kIsSigned) value = value < -value ? -value : value;
    return value;
  }

  template <class Real>
  ZEROTRAIN_DEVICE static Real value_of(Real code, float scale) {
    const Real root = (code - kZero) * (1 / kLevels);
    const Real square = root * magnitude(root);
    return (kIsSigned ? square : square * square) * scale;
  }

  // The code is the result's integer part. `noise` is a whole number below kMomentNoiseLevels.
  template <class Real, class Sqrt>
  ZEROTRAIN_DEVICE static Real code_of(Real value, float inverse_scale, Real noise, Sqrt sqrt) {
    const Real root = sqrt(magnitude(value) * inverse_scale);
    const Real offset = noise * (1.0F / kMomentNoiseLevels) + (kZero + 0.5F / kMomentNoiseLevels);
    if constexpr (kIsSigned) {
      return (value < 0 ? -root : root) * kLevels + offset;
    } else {
      // Adam divides by the second moment, so that is never rounded down to zero.
      const Real code = sqrt(root) * kLevels + offset;
      const Real least = value > 0 ? Real{} + 1 : Real{};
      return code < least ? least : code;
    }
  }

  // The two moments take different bits of an element's noise.
  template <class Bits>
  ZEROTRAIN_DEVICE static Bits noise_of(Bits bits) {
    return (kIsSigned ? bits >> 16 : bits) % kMomentNoiseLevels;
  }
};

// These run on the host. Encoding rounds to nearest.
void decode_moments(Moment kind, const void* blocks, int64_t count, float* values);
void encode_moments(Moment kind, const float* values, int64_t count, void* blocks);

}  // namespace zerotrain
