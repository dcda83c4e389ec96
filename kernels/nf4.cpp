#include "kernels/nf4.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kernels/array.h"

namespace zerotrain {
namespace {

// Quantiles of the normal distribution, from the QLoRA paper's appendix.
constexpr std::array<float, 16> kLevels = {-1.0F,
                                           -0.6961928009986877F,
                                           -0.5250730514526367F,
                                           -0.39491748809814453F,
                                           -0.28444138169288635F,
                                           -0.18477343022823334F,
                                           -0.09105003625154495F,
                                           0.0F,
                                           0.07958029955625534F,
                                           0.16093020141124725F,
                                           0.24611230194568634F,
                                           0.33791524171829224F,
                                           0.44070982933044434F,
                                           0.5626170039176941F,
                                           0.7229568362236023F,
                                           1.0F};

}  // namespace

void quantize_nf4(std::span<const float> values, uint8_t* codes, float* scales) {
  for (size_t first = 0; first < values.size(); first += kNf4Block) {
    const size_t count = std::min<size_t>(kNf4Block, values.size() - first);
    const float* block = &values[first];
    // Magnitudes order as their bits do, and an integer maximum vectorises.
    int32_t largest = 0;
    for (size_t i = 0; i < count; ++i)
      largest = std::max(largest, std::bit_cast<int32_t>(std::abs(block[i])));
    const float scale = scales[first / kNf4Block] = std::bit_cast<float>(largest);
    const float inverse = 1 / std::max(scale, 1e-38F);
    for (size_t i = 0; i < count; ++i) {
      int code = 0;
      for (size_t level = 1; level < kLevels.size(); ++level)
        code += block[i] * inverse > (kLevels[level - 1] + kLevels[level]) / 2 ? 1 : 0;
      codes[first + i] = static_cast<uint8_t>(code);
    }
  }
}

void round_to_nf4(std::span<float> values) {
  std::vector<uint8_t> codes(values.size());
  std::vector<float> scales(values.size() / kNf4Block + 1);
  quantize_nf4(values, codes.data(), scales.data());
  for (size_t i = 0; i < values.size(); ++i) values[i] = kLevels[codes[i]] * scales[i / kNf4Block];
}

ExpandNf4 Nf4Packing::expansion(const at::Tensor& packed, const at::Tensor& out,
                                int64_t parts) const {
  ExpandNf4 op{.parts = parts,
               .part_size = out.numel() / parts,
               .part_words = words(out.numel() / parts),
               .block_bits = std::countr_zero(static_cast<uint64_t>(block)),
               .packed = array_of(packed),
               .out = array_of(out)};
  std::ranges::copy(kLevels, op.levels);
  return op;
}

}  // namespace zerotrain
