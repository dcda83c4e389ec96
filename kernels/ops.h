// The fused operations, as plain structs of pointers and sizes. Each has a reference implementation
// in ATen that defines it (reference_ops.cpp), a vectorised CPU kernel (cpu/) and a CUDA kernel
// (cuda/). All compute in fp32, whatever their arrays hold. This header needs no LibTorch.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "kernels/kinds.h"

namespace zerotrain {

// Contiguous floating-point elements, at any alignment. Null `data` means absent.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFp32;
  int8_t gpu = -1;  // which GPU holds it; only the reference implementations need to know
  // Only a specialised CUDA kernel sets this, for itself: every chunk that it touches is complete
  // and starts on a 16-byte boundary.
  bool aligned = false;
};

// One step of an optimizer, with every constant folded on the host:
//   g = gradient_scale * gradient + coupled_decay * p
//   m' = beta1 m + gain1 g
//   p' = keep * p - step_size * direction
// Adam has v' = beta2 v + gain2 g^2, and the direction
// m' / (sqrt(v') * inverse_sqrt_correction2 + epsilon). SGD's is beta2 m + gain2 g, and Lion's is
// the sign of that.
struct UpdateFactors {
  float gradient_scale = 1;
  float coupled_decay = 0;
  float keep = 1;
  float beta1 = 0;
  float gain1 = 1;
  float beta2 = 0;
  float gain2 = 1;
  float step_size = 0;
  float inverse_sqrt_correction2 = 1;
  float epsilon = 0;
  OptimizerKind kind = OptimizerKind::kAdam;
};

// Optimizer state in bf16 uses stochastic rounding, so that small updates count on average. The
// noise depends on the key and on an element's position in its unsharded tensor, so it is the same
// on every parallel layout. Element i of the arrays is element `first + i` of a Box with this
// offset, run and stride.
struct RoundingNoise {
  uint32_t key = 0;
  int64_t first = 0;
  int64_t offset = 0;
  int64_t run = INT64_MAX;
  int64_t stride = 0;
};

// The noise is scramble(key ^ position), and scramble of that where more bits are needed. With
// these factors, scramble is Chris Wellons's lowbias32 hash.
constexpr uint32_t kScrambleFirst = 0x7FEB352D;
constexpr uint32_t kScrambleSecond = 0x846CA68B;

// Unscales, clips, updates and casts in one pass over memory.
struct OptimizerUpdate {
  int64_t count = 0;
  Array gradient;
  Array master;
  Array first_moment;   // may be absent, and is then zero
  Array second_moment;  // Adam's only
  Array weights;        // receives the new master weights (weight_rounding.h); may be absent
  UpdateFactors factors;
  RoundingNoise noise;
  // The moments' arrays are then fp32 words that hold the blocks of moment_codes.h.
  bool has_8bit_moments = false;
};

// sum += term. A sum in 16 bits loses nothing on average. Either it uses stochastic rounding, with
// noise from each index, or it is `compensated`: the rounding error replaces the term.
struct Accumulate {
  int64_t count = 0;
  Array sum;
  Array term;
  uint32_t key = 0;
  bool compensated = false;  // only if the sum is in 16 bits
};

// The bits of a float that a 16-bit type drops, and fp16's least normal number.
constexpr uint32_t kBelowBf16 = 0xFFFF;
constexpr uint32_t kBelowFp16 = 0x1FFF;
constexpr float kLeastNormalFp16 = 0x1p-14F;

// An element is zeroed if scramble(scramble(key ^ its row's key) ^ its column) is below
// `threshold`, and otherwise multiplied by `scale`. Only the low 32 bits of a row's key count.
struct DropoutMask {
  const int64_t* row_keys = nullptr;  // null if nothing is dropped
  uint32_t key = 0;
  uint32_t threshold = 0;
  float scale = 1;
  int64_t first = 0;  // the number of the first column; in attention, of the first head
};

// In attention's dropout, a row's key is its query's key plus this constant times its head. The
// columns are the positions of the attended tokens.
constexpr uint32_t kKeyStepOfAHead = 0x9E3779B9;

struct DropElements {
  int64_t rows = 0;
  int64_t columns = 0;
  DropoutMask mask;
  Array x;
  Array out;  // may be `x`
};

// *total += the sum of the squares. Not finite if any element is not.
struct SumSquares {
  int64_t count = 0;
  Array values;
  double* total = nullptr;
};

// The first half of cross-entropy. For each row of logits: the log of the sum of its exponentials,
// and its target's logit. A target outside the columns is on another rank, and gives 0.
struct LogSumExp {
  int64_t rows = 0;
  int64_t columns = 0;
  Array logits;
  const int64_t* targets = nullptr;
  float* log_sum_exps = nullptr;
  float* target_logits = nullptr;
  // Whether to go on to SoftmaxGradient while the row is still in cache. That is possible only if
  // no other rank holds a part of the vocabulary.
  bool writes_gradient = false;
  float scale = 1;
};

// The second half of cross-entropy, in place:
//   logits = scale * (exp(logits - log_sum_exp) - one_hot(target)).
struct SoftmaxGradient {
  int64_t rows = 0;
  int64_t columns = 0;
  Array logits;
  const int64_t* targets = nullptr;
  const float* log_sum_exps = nullptr;
  float scale = 1;
  const float* row_scales = nullptr;  // a further factor for each row; may be null
};

// For each row, some columns' part of KL(teacher || student), or of KL(student || teacher) if it is
// `reverse`. Those of the student's logits may then become a multiple of the whole KL's gradient.
struct Divergence {
  int64_t rows = 0;
  int64_t columns = 0;
  Array student;
  int64_t student_stride = 0;
  Array teacher;  // in fp32
  int64_t teacher_stride = 0;
  const float* student_log_sum_exps = nullptr;
  const float* teacher_log_sum_exps = nullptr;
  bool reverse = false;
  float* sums = nullptr;
  bool sums_are_given = false;  // they are those of all ranks' columns, and are only read
  bool writes_gradient = false;
  float scale = 1;
};

// RMSNorm or LayerNorm of each row, after an optional residual add:
//   sum = x + addend;  out = (sum - mean) / sqrt(variance + epsilon) * weight + bias
struct Normalization {
  int64_t rows = 0;
  int64_t columns = 0;
  bool centered = false;  // LayerNorm; otherwise the mean is taken as 0
  float epsilon = 0;
  Array weight;
};

// On a GPU, several rows of up to this many columns share a block.
constexpr int64_t kNarrowNorm = 256;

struct NormForward {
  Normalization norm;
  Array x;
  Array addend;  // may be absent, and then so is `sum`
  Array bias;    // may be absent
  Array sum;
  Array out;
  Array sum_again;  // a second copy of `sum`, which may be absent
};

struct NormBackward {
  Normalization norm;
  Array sum;
  Array d_out;
  Array d_sum;  // may be absent
  Array d_x;
  // Each slice of `slice_rows` rows writes its partial sum to its own fp32 row of the two arrays
  // below, so no two threads share a row. Either array may be absent.
  int64_t slice_rows = 1;
  Array d_weight_slices;
  Array d_bias_slices;
};

// sum += the rows of `terms`.
struct AddRows {
  int64_t rows = 0;
  int64_t columns = 0;
  Array terms;
  Array sum;
};

// What comes between the QKV projection and attention. Each query and key head goes through
// RMSNorm, if there are weights, and then RoPE rotates its element i with element i + frequencies.
struct HeadPreparation {
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t frequencies = 0;  // may be 0
  Array cosines;            // [tokens, frequencies]
  Array sines;
  Array query_weight;  // may be absent, and then so is `key_weight`
  Array key_weight;
  float epsilon = 0;
  Array x;  // [tokens, heads + 2 * kv_heads, head_size]; backward needs it only with weights
};

struct HeadsForward {
  HeadPreparation heads;
  Array out;  // `x` itself, unless there are weights
};

// Heads [tokens, heads, head_size], with a stride between tokens.
struct SpacedHeads {
  Array array;
  int64_t token_stride = 0;
};

struct HeadsBackward {
  HeadPreparation heads;
  SpacedHeads d_queries;
  SpacedHeads d_keys;
  SpacedHeads d_values;
  Array d_x;
  // Partial sums of the weights' gradients, as in NormBackward, with a row for each slice of tokens
  // and each head.
  int64_t slice_tokens = 1;
  Array d_query_weight_slices;
  Array d_key_weight_slices;
};

// out = f(x); or, if gated, a row of x is [gate, up] and out = f(gate) * up.
struct ActivationForward {
  int64_t rows = 0;
  int64_t columns = 0;  // the columns of `out`
  Activation function = Activation::kSilu;
  bool gated = false;
  Array x;
  Array out;
};

struct ActivationBackward {
  ActivationForward forward;  // its `out` holds the output's gradient
  Array d_x;
};

// Adds each token's row of `d_out` to its id's row of `d_table`, which is rounded once. The padding
// id and ids outside the table are left out.
struct EmbeddingBackward {
  int64_t tokens = 0;
  int64_t embedding_size = 0;
  int64_t rows = 0;  // the table's rows
  int64_t padding_id = -1;
  const int64_t* sorted_ids = nullptr;
  const int64_t* order = nullptr;  // the token that each sorted id belongs to
  Array d_out;
  Array d_table;
};

// out = levels[code] * scale, for parts that are packed as nf4.h describes.
struct ExpandNf4 {
  int64_t parts = 1;
  int64_t part_size = 0;  // in elements; a multiple of 64
  int64_t part_words = 0;
  int block_bits = 6;  // 2 to this power of elements share a scale
  Array packed;
  Array out;
  float levels[16] = {};
};

// Causal attention within packed sequences. Only CPUs have kernels of ours for it. Its reference
// implementation is LibTorch's attention, which is what a GPU runs.
struct AttentionForward {
  const int64_t* starts = nullptr;      // each sequence's offset, and then the end of the last
  const int64_t* key_starts = nullptr;  // the same for its keys, which end where its queries do
  int64_t sequences = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  AttentionScores scores;
  DropoutMask dropout;
  Array qkv;       // [tokens, heads + 2 * kv_heads, head_size]
  Array gathered;  // if present, [keys, 2 * kv_heads, head_size] in place of those in `qkv`
  Array out;       // [tokens, heads, head_size]
  float* log_sum_exps = nullptr;  // [tokens, heads]; for backward
};

struct AttentionBackward {
  AttentionForward forward;
  Array d_out;
  Array d_qkv;
  Array d_gathered;
};

// Which of LibTorch's CUDA attention kernels takes sequences of different lengths in one call.
enum class RaggedAttention : uint8_t { kNone, kFlash, kMemoryEfficient };
constexpr int64_t kWidestFlashHead = 256;

// Which sequences cuDNN's attention takes from flash. By default it takes none.
struct CudnnLengths {
  int64_t equal = 0;  // a tile whose sequences all have this length is one batch
  // Each sequence within these bounds may be padded, and get a call of its own.
  int64_t shortest = 0;
  int64_t longest = 0;

  bool any() const { return equal > 0 || longest > 0; }
};

// Which kernel multiplies all of a layer's experts in one launch.
enum class GroupedKernel : uint8_t { kNone, kLibTorch, kCutlass };

// These operations are defined in the ops.h of the folders fp8, attention, experts, recurrent and
// decoding.
struct QuantizeRows;
struct NormToFp8;
struct ActivationToFp8;
struct ActivationBackwardToFp8;
struct TransposeFp8;
struct AttentionWeights;
struct AttentionWeightsBackward;
struct Routing;
struct RoutingBackward;
struct SortRoutedTokens;
struct FindRanks;
struct SpreadRows;
struct ActivateRouted;
struct ActivateRoutedBackward;
struct CombineRows;
struct AddExpertTerms;
struct ShortConvolution;
struct ShortConvolutionBackward;
struct GatedNorm;
struct GatedNormBackward;
struct DeltaRule;
struct DeltaRuleBackward;
struct MambaScan;
struct MambaScanBackward;
struct InvertTriangles;
struct PagedAttention;
struct RecurrentStep;
struct SampleTokens;

// One implementation of every operation. A call runs on the stream whose work makes it.
struct Kernels {
  void (*optimizer_update)(const OptimizerUpdate&) = nullptr;
  void (*accumulate)(const Accumulate&) = nullptr;
  void (*drop_elements)(const DropElements&) = nullptr;
  void (*sum_squares)(const SumSquares&) = nullptr;
  void (*log_sum_exp)(const LogSumExp&) = nullptr;
  void (*softmax_gradient)(const SoftmaxGradient&) = nullptr;
  void (*divergence)(const Divergence&) = nullptr;
  void (*norm_forward)(const NormForward&) = nullptr;
  void (*norm_backward)(const NormBackward&) = nullptr;
  void (*add_rows)(const AddRows&) = nullptr;
  void (*heads_forward)(const HeadsForward&) = nullptr;
  void (*heads_backward)(const HeadsBackward&) = nullptr;
  void (*activation_forward)(const ActivationForward&) = nullptr;
  void (*activation_backward)(const ActivationBackward&) = nullptr;
  void (*embedding_backward)(const EmbeddingBackward&) = nullptr;
  void (*expand_nf4)(const ExpandNf4&) = nullptr;
  void (*quantize_rows)(const QuantizeRows&) = nullptr;
  void (*norm_to_fp8)(const NormToFp8&) = nullptr;
  void (*activation_to_fp8)(const ActivationToFp8&) = nullptr;
  void (*activation_backward_to_fp8)(const ActivationBackwardToFp8&) = nullptr;
  void (*transpose_fp8)(const TransposeFp8&) = nullptr;
  void (*route)(const Routing&) = nullptr;
  void (*route_backward)(const RoutingBackward&) = nullptr;
  void (*sort_routed_tokens)(const SortRoutedTokens&) = nullptr;
  void (*find_ranks)(const FindRanks&) = nullptr;
  void (*spread_rows)(const SpreadRows&) = nullptr;
  void (*activate_routed)(const ActivateRouted&) = nullptr;
  void (*activate_routed_backward)(const ActivateRoutedBackward&) = nullptr;
  void (*combine_rows)(const CombineRows&) = nullptr;
  void (*add_expert_terms)(const AddExpertTerms&) = nullptr;
  void (*convolve)(const ShortConvolution&) = nullptr;
  void (*convolve_backward)(const ShortConvolutionBackward&) = nullptr;
  void (*gated_norm)(const GatedNorm&) = nullptr;
  void (*gated_norm_backward)(const GatedNormBackward&) = nullptr;
  void (*delta_rule)(const DeltaRule&) = nullptr;  // null if it is unfused, as is its backward
  void (*delta_rule_backward)(const DeltaRuleBackward&) = nullptr;
  void (*mamba_scan)(const MambaScan&) = nullptr;  // likewise
  void (*mamba_scan_backward)(const MambaScanBackward&) = nullptr;
  void (*invert_triangles)(const InvertTriangles&) = nullptr;
  void (*attention_forward)(const AttentionForward&) = nullptr;
  void (*attention_backward)(const AttentionBackward&) = nullptr;
  void (*attention_weights)(const AttentionWeights&) = nullptr;
  void (*attention_weights_backward)(const AttentionWeightsBackward&) = nullptr;
  void (*paged_attention)(const PagedAttention&) = nullptr;
  void (*recurrent_step)(const RecurrentStep&) = nullptr;
  void (*sample_tokens)(const SampleTokens&) = nullptr;
  RaggedAttention ragged_attention[3] = {};                 // by DType
  RaggedAttention wide_attention = RaggedAttention::kNone;  // for heads past kWidestFlashHead
  CudnnLengths cudnn;
  GroupedKernel grouped_matmul = GroupedKernel::kNone;
  bool pass_sums = false;  // whether a bf16 matmul can add to a sum over passes
};

Kernels reference_kernels();
Kernels cuda_kernels();

// What only CPU ranks need: target = the sum of `sources` in their order, in fp32 (or fp64).
struct OrderedSum {
  int64_t count = 0;
  const Array* sources = nullptr;
  int source_count = 0;
  Array target;  // may be one of the sources
};

// An operand of a matmul. "Depth" is the summed dimension. One of the strides is 1.
struct MatmulOperand {
  Array array;
  int64_t outer_stride = 0;
  int64_t depth_stride = 0;
};

// out = left right + bias, plus what `out` held if `accumulate`. No size is 0.
struct Matmul {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  MatmulOperand left;
  MatmulOperand right;  // of the same type as `left`
  Array bias;           // may be absent
  Array out;
  int64_t out_stride = 0;
  bool accumulate = false;
};

struct CpuKernels {
  const char* instruction_set = nullptr;
  Kernels fused;
  void (*ordered_sum)(const OrderedSum&) = nullptr;
  void (*matmul)(const Matmul&) = nullptr;
};

}  // namespace zerotrain
