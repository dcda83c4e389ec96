// Stochastic rounding and dropout for the CPU kernels.
#pragma once

#include "kernels/cpu/parallel.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline Words scramble(Words bits) {
  bits = (bits ^ bits >> 16) * kScrambleFirst;
  bits = (bits ^ bits >> 15) * kScrambleSecond;
  return bits ^ bits >> 16;
}

// Rounds to one of the two nearest values that `target` can hold. The low half of `noise` chooses
// which.
inline Floats round_stochastically(Array target, Floats values, Words noise) {
  const auto add_noise_and_truncate = [noise](Floats exact, uint32_t below) {
    const auto rounded = bits_as<Floats>((bits_as<Words>(exact) + (noise & below)) & ~below);
    return exact == exact ? rounded : exact;  // NOLINT(misc-redundant-expression): a NaN stays one
  };
  if (target.dtype == DType::kBf16) return add_noise_and_truncate(values, kBelowBf16);
  if (target.dtype != DType::kFp16) return values;
  // Subnormal numbers have the same spacing as the least normal ones, so they are lifted into that
  // range for rounding.
  const Floats least = values < 0 ? splat(-kLeastNormalFp16) : splat(kLeastNormalFp16);
  const Floats lift = larger(values, -values) < kLeastNormalFp16 ? least : Floats{};
  return add_noise_and_truncate(values + lift, kBelowFp16) - lift;
}

// Dropout's factor for each element: 0 or the scale. `rows` are scramble(key ^ the row's key).
inline Floats dropout_factors(const DropoutMask& mask, Words rows, Words columns) {
  return scramble(rows ^ columns) < mask.threshold ? Floats{} : splat(mask.scale);
}

inline void drop_elements(const DropElements& op) {
  parallel_rows(op.rows, op.columns, [&](int64_t row) {
    const Words of_row =
        scramble(Words{} + (static_cast<uint32_t>(op.mask.row_keys[row]) ^ op.mask.key));
    for_each_vector(0, op.columns, [op, row, of_row](int64_t i, int64_t n) {
      const Words columns = static_cast<uint32_t>(op.mask.first + i) + lane_numbers();
      const int64_t at = row * op.columns + i;
      store(op.out, at, load(op.x, at, n) * dropout_factors(op.mask, of_row, columns), n);
    });
  });
}

}  // namespace zerotrain::ZEROTRAIN_ISA
