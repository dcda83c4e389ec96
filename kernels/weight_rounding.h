// Stochastic rounding of weights to 16 bits. This header needs no LibTorch.
//
// A fine-tune moves most weights by less than half the gap between two bf16 values, so rounding to
// nearest would give the base model back. Instead a weight is rounded up once it passes a
// threshold, and the thresholds are spread evenly over the gap, which keeps small changes on
// average.
//
// A threshold is the Fibonacci hash of the weight's upper 16 bits and of its position in its
// unsharded tensor, modulo a period. It depends on no seed, step or layout, so training, a resume,
// the export and whatever loads a checkpoint all round the same master weights alike. The period
// lets one launch cover several tensors.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

constexpr uint32_t kRoundingPeriod = 256;
constexpr uint32_t kFibonacciFactor = 0x9E3779B9;  // 2^32 over the golden ratio

// The upper bits of the hash are the evenly distributed ones. These shifts leave as many bits as
// the type drops.
constexpr int kHashShiftBf16 = 16;
constexpr int kHashShiftFp16 = 19;

// An update that leaves `exact` as it is, and so only writes it to `rounded`.
constexpr OptimizerUpdate rounding_of(int64_t count, Array exact, Array rounded,
                                      const RoundingNoise& positions) {
  return {.count = count,
          .gradient = exact,
          .master = exact,
          .weights = rounded,
          .factors = {.gradient_scale = 0, .kind = OptimizerKind::kSgd},
          .noise = positions};
}

}  // namespace zerotrain
