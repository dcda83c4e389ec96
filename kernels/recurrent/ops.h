// The fused operations of the recurrent mixers: Gated DeltaNet, Mamba-2 and short convolutions.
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
  Array bias;   // may be absent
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
  // Mamba-2's form: out = RMSNorm(x * SiLU(gate)), and the weight has a row for each head.
  bool gates_first = false;
};

struct GatedNormBackward {
  GatedNorm forward;  // its `out` holds the output's gradient
  Array d_x;
  Array d_gate;  // contiguous
  // Partial sums of the weight's gradient, as in NormBackward: fp32 [slices, heads, columns].
  int64_t slice_tokens = 1;
  Array d_weight_slices;
};

constexpr int kChunkTokens = 64;

// The fused delta rule takes only this head size, for keys and for values.
constexpr int kDeltaHead = 128;
constexpr float kDeltaLengthEpsilon = 1e-6F;  // added to a query's or a key's squared length

// The factors of one token and value head; see delta_chunk.h.
struct DeltaToken {
  int first;        // its sequence's first token in the chunk, or -1 if that began earlier
  float log_decay;  // summed over the chunk's tokens up to this one, within its sequence
  float strength;
  float query_scale;
  float key_scale;
  float of_state;    // what is left here of the state before the chunk
  float key_at_end;  // the key's scale, times the decay from here to the chunk's end
};

// The delta rule of recurrence.h. Its reference implementation is in unfused.h. All arrays have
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

// The fused kernels of Mamba-2 take only these sizes.
constexpr int kMambaKey = 128;
constexpr int kMambaValue = 64;

// Mamba-2's rule of recurrence.h. Its reference implementation is in unfused.h. All arrays have the
// type of `qkv`.
struct MambaScan {
  int64_t tokens = 0;
  int64_t chunks = 0;
  int key_heads = 0;
  int value_heads = 0;
  const int64_t* positions = nullptr;
  Array qkv;
  const float* log_decays = nullptr;  // [tokens, value_heads]
  const float* strengths = nullptr;
  const float* skips = nullptr;  // [value_heads]
  Array out;
  Array states;  // workspace: S before each chunk, [chunks, value_heads, kMambaKey, kMambaValue]
  const float* first_state = nullptr;  // as in DeltaRule
  float* last_state = nullptr;
};

struct MambaScanBackward {
  MambaScan forward;  // its `out` holds the output's gradient
  Array d_states;     // workspace: the gradient of S after each chunk
  Array d_qkv;
  float* d_log_decays = nullptr;
  float* d_strengths = nullptr;
  float* d_skips = nullptr;  // [chunks, value_heads]
};

// Inverts fp32 matrices that are taken to have ones on the diagonal, and zeros above it.
struct InvertTriangles {
  int64_t count = 0;
  int64_t size = 0;
  Array triangles;
  Array out;
};

}  // namespace zerotrain
