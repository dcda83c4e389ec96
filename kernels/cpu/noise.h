// What CPU kernels do at random: rounding and dropout.
#pragma once

#include "kernels/cpu/parallel.h"

namespace zerotrain::ZEROTRAIN_ISA {

inline Words scramble(Words bits) {
  bits = (bits ^ bits >> 16) * kScrambleFirst;
  bits = (bits ^ bits >> 15) * kScrambleSecond;
  return bits ^ bits >> 16;
}

// One of the two nearest values that `target` can hold, by the low half of `noise`.
inline Floats rounded_for(Array target, Floats values, Words noise) {
  const auto cut = [noise](Floats exact, uint32_t below) {
    const auto rounded = bits_as<Floats>((bits_as<Words>(exact) + (noise & below)) & ~below);
    return exact == exact ? rounded : exact;  // NOLINT(misc-redundant-expression): a NaN stays one
  };
  if (target.dtype == DType::kBf16) return cut(values, kBelowBf16);
  if (target.dtype != DType::kFp16) return values;
  // Subnormal numbers lie as far apart as those that this lifts them to.
  const Floats least = values < 0 ? splat(-kLeastNormalFp16) : splat(kLeastNormalFp16);
  const Floats lift = larger(values, -values) < kLeastNormalFp16 ? least : Floats{};
  return cut(values + lift, kBelowFp16) - lift;
}

// 0 or the scale. `rows` are scramble(key ^ the row's key).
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
