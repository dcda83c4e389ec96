// The variants of operations that an architecture chooses among.
#pragma once

#include <cstdint>

namespace zerotrain {

enum class Activation : uint8_t {
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu,
  kClamped,
  kSquaredRelu,
  kIdentity
};

// The clamped activation is always gated: g * sigmoid(kClampedSlope * g) * (u + 1), where the gate
// g is at most kClampedLimit, and u is clamped to plus or minus kClampedLimit.
constexpr float kClampedSlope = 1.702F;
constexpr float kClampedLimit = 7;

constexpr int64_t kMostExperts = 1024;

// DeepSeek-V3's router. An expert's score is the sigmoid of its logit. A bias is added for the
// choice alone, and a token is limited to the groups of experts whose best two score highest.
struct SigmoidRouting {
  int64_t groups = 1;
  int64_t top_groups = 1;
  double scale = 1;  // multiplies the routing weights
};

enum class NormKind : uint8_t { kRms, kLayer };

enum class OptimizerKind : uint8_t { kAdam, kLion, kSgd };

// Which kernel a GPU uses for attention, where cuDNN's is an option.
enum class AttentionChoice : uint8_t { kFaster, kFlash, kCudnn };

// The kernels that only some runs use. Start-up checks only those that it needs.
struct KernelFamilies {
  bool experts = false;
  bool convolution = false;  // and the gated norm
  bool delta_rule = false;
  bool mamba = false;
  bool fp8 = false;  // only a GPU has these
  bool decoding = false;

  static KernelFamilies all(bool gpu) { return {true, true, true, true, gpu, true}; }

  void add(const KernelFamilies& other) {
    experts |= other.experts;
    convolution |= other.convolution;
    delta_rule |= other.delta_rule;
    mamba |= other.mamba;
    fp8 |= other.fp8;
    decoding |= other.decoding;
  }
};

// How a query's dot product with a key becomes its score.
struct AttentionScores {
  float scale = 1;
  float softcap = 0;           // above 0, a score s becomes softcap * tanh(s / softcap)
  int64_t window = INT64_MAX;  // a token sees this many keys, its own included
};

enum class WeightLayout : uint8_t {
  kOutIn,  // torch.nn.Linear
  kInOut,  // GPT-2's Conv1D
};

}  // namespace zerotrain
