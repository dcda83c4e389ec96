// The variants of operations that an architecture chooses among.
#pragma once

#include <cstdint>

namespace zerotrain {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

enum class NormKind : uint8_t { kRms, kLayer };

enum class WeightLayout : uint8_t {
  kOutIn,  // torch.nn.Linear
  kInOut,  // GPT-2's Conv1D
};

}  // namespace zerotrain
