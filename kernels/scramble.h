// The hash behind stochastic rounding and dropout, for the reference implementations.
#pragma once

#include <ATen/TensorOperators.h>

#include "kernels/ops.h"

namespace zerotrain {

// The 32-bit values are held in 64-bit integers, whose products wrap harmlessly.
inline at::Tensor scramble(at::Tensor bits) {
  for (const auto& [shift, factor] : {std::pair(16, kScrambleFirst), {15, kScrambleSecond}})
    bits = (bits ^ bits.bitwise_right_shift(shift)) * int64_t{factor} & int64_t{0xFFFFFFFF};
  return bits ^ bits.bitwise_right_shift(16);
}

inline at::Tensor scramble(const at::Tensor& numbers, uint32_t key) {
  return scramble((numbers ^ int64_t{key}) & int64_t{0xFFFFFFFF});
}

}  // namespace zerotrain
