#include "kernels/moment_codes.h"

#include <algorithm>
#include <cmath>

namespace zerotrain {
namespace {

template <Moment Kind>
void decode(const MomentBlock* block, int64_t count, float* values) {
  for (int64_t first = 0; first < count; first += kMomentBlock, ++block) {
    for (int64_t i = 0; i < std::min<int64_t>(kMomentBlock, count - first); ++i)
      values[first + i] =
          MomentCodec<Kind>::template value_of<float>(block->codes[i], block->scale);
  }
}

template <Moment Kind>
void encode(const float* values, int64_t count, MomentBlock* block) {
  constexpr float kHalfWay = kMomentNoiseLevels / 2.0F;
  for (int64_t first = 0; first < count; first += kMomentBlock, ++block) {
    float own[kMomentBlock] = {};
    std::copy_n(values + first, std::min<int64_t>(kMomentBlock, count - first), own);
    block->scale = kLeastMomentScale;
    for (const float value : own) block->scale = std::max(block->scale, std::abs(value));
    std::ranges::transform(own, block->codes, [inverse = 1 / block->scale](float value) {
      return static_cast<uint8_t>(MomentCodec<Kind>::code_of(value, inverse, kHalfWay, sqrtf));
    });
  }
}

}  // namespace

void decode_moments(Moment kind, const void* blocks, int64_t count, float* values) {
  (kind == Moment::kFirst
       ? decode<Moment::kFirst>
       : decode<Moment::kSecond>)(static_cast<const MomentBlock*>(blocks), count, values);
}

void encode_moments(Moment kind, const float* values, int64_t count, void* blocks) {
  (kind == Moment::kFirst
       ? encode<Moment::kFirst>
       : encode<Moment::kSecond>)(values, count, static_cast<MomentBlock*>(blocks));
}

}  // namespace zerotrain
