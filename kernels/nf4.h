// NormalFloat4, the 4-bit format of QLoRA, with bitsandbytes' codes. Each block of 64 consecutive
// elements of a tensor is divided by its largest magnitude, and each quotient becomes the nearest
// of 16 levels.
#pragma once

#include <span>

#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

constexpr int64_t kNf4Block = 64;

// Quantises whole blocks, and perhaps a tensor's last, shorter one. `codes` gets a byte for each
// value, and `scales` a float for each block.
void quantize_nf4(std::span<const float> values, uint8_t* codes, float* scales);

// Quantises and dequantises in place: each value becomes the one that its code stands for.
void round_to_nf4(std::span<float> values);

// How a rank keeps a multiple of 64 elements, in 32-bit words: two codes a byte, the first in the
// high half, and then a scale for each `block` elements. A block is shorter than 64 only where a
// rank's slices cut through a tensor's blocks; the shorter blocks then repeat the scale.
struct Nf4Packing {
  int64_t block = kNf4Block;  // a power of two

  int64_t words(int64_t elements) const { return elements / 8 + elements / block; }

  // The operation that dequantises `parts` packed arrays that lie end to end.
  ExpandNf4 expansion(const at::Tensor& packed, const at::Tensor& out, int64_t parts) const;
};

}  // namespace zerotrain
