// The fused operations of Gated DeltaNet.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// Each channel of a token becomes the activation of a weighted sum of itself and of the tokens
// before it in its sequence. The weight's last row multiplies the token itself.
struct ShortConvolution {
  int64_t tokens = 0;
  int64_t channels = 0;
  int64_t kernel_size = 0;
  const int64_t* positions = nullptr;
  Array weight;  // [kernel_size, channels]
  Array x;
  int64_t x_stride = 0;  // between tokens
  Activation function = Activation::kSilu;
  Array out;
  Array d_out;  // if this is present, `out` gets the gradient of the sums instead
};

struct ShortConvolutionBackward {
  ShortConvolution forward;  // its `out` holds the gradient of the sums
  Array d_x;
  // Partial sums of the weight's gradient, as in NormBackward: fp32 [slices, kernel_size,
  // channels]. The array may be absent.
  int64_t slice_tokens = 1;
  Array d_weight_slices;
};

// out = RMSNorm(x) * SiLU(gate), where a row is one head of one token.
struct GatedNorm {
  Normalization norm;
  int64_t heads = 0;
  Array x;
  SpacedHeads gate;
  Array out;
};

struct GatedNormBackward {
  GatedNorm forward;  // its `out` holds the output's gradient
  Array d_x;
  Array d_gate;            // contiguous
  int64_t slice_rows = 1;  // as in NormBackward
  Array d_weight_slices;
};

// The fused delta rule takes only this head size, for keys and for values.
constexpr int kDeltaHead = 128;
constexpr int kDeltaChunk = 64;
constexpr float kDeltaLengthEpsilon = 1e-6F;  // added to a query's or a key's squared length

// The factors of one token and value head; see chunk.h.
struct DeltaToken {
  int first;        // its sequence's first token in the chunk, or -1 if that began earlier
  float log_decay;  // summed over the chunk's tokens up to this one, within its sequence
  float strength;
  float query_scale;
  float key_scale;
  float of_state;    // what is left here of the state before the chunk
  float key_at_end;  // the key's scale, times the decay from here to the chunk's end
};

// The delta rule of delta_rule.h. Its reference implementation is unfused_rule.h. All arrays have
// the type of `qkv`.
struct DeltaRule {
  int64_t tokens = 0;
  int64_t chunks = 0;
  int key_heads = 0;
  int value_heads = 0;
  const int64_t* positions = nullptr;
  Array qkv;
  const float* log_decays = nullptr;  // [tokens, value_heads]
  const float* strength_logits = nullptr;
  Array out;
  const float* first_state = nullptr;  // [value_heads, kDeltaHead, kDeltaHead]; null for zeros
  float* last_state = nullptr;         // may be null

  // Forward writes these for each chunk and value head, and backward reads them.
  DeltaToken* factors = nullptr;
  Array inverses;  // T
  Array scores;
  Array states;   // S before the chunk; absent if there will be no backward, as is `written`
  Array written;  // U, shaped like `out`
};

struct DeltaRuleBackward {
  DeltaRule forward;  // its `out` holds the output's gradient
  Array d_states;     // workspace, shaped like `states`
  Array d_residuals;  // workspace, shaped like `out`
  Array d_qkv;
  float* d_log_decays = nullptr;
  float* d_strength_logits = nullptr;
};

// Inverts fp32 matrices that are taken to have ones on the diagonal, and zeros above it.
struct InvertTriangles {
  int64_t count = 0;
  int64_t size = 0;
  Array triangles;
  Array out;
};

}  // namespace zerotrain
