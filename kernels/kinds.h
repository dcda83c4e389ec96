// The variants of operations that an architecture chooses among.
#pragma once

#include <cstdint>

namespace zerotrain {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu, kClamped };

// The clamped one is always gated: g * sigmoid(kClampedSlope * g) * (u + 1), where the gate g is at
// most kClampedLimit, and u within that of 0.
constexpr float kClampedSlope = 1.702F;
constexpr float kClampedLimit = 7;

constexpr int64_t kMostExperts = 1024;

enum class NormKind : uint8_t { kRms, kLayer };

enum class OptimizerKind : uint8_t { kAdam, kLion, kSgd };

// For sequences of one length, on a GPU.
enum class AttentionChoice : uint8_t { kFaster, kFlash, kCudnn };

// How a query's product with a key becomes its score.
struct AttentionScores {
  float scale = 1;
  float cap = 0;               // above 0, a score s becomes cap * tanh(s / cap)
  int64_t window = INT64_MAX;  // a token sees this many keys, its own included
};

enum class WeightLayout : uint8_t {
  kOutIn,  // torch.nn.Linear
  kInOut,  // GPT-2's Conv1D
};

}  // namespace zerotrain
