// CUDA kernels for the weights of blockwise attention, with a warp for each row.
#pragma once

#include <cfloat>

#include "kernels/attention/ops.h"
#include "kernels/cuda/noise.cuh"
#include "kernels/cuda/specialization.cuh"

namespace zerotrain::cuda {

using ScoreTeam = Team<kWarp>;

template <class Visitor>
__host__ __device__ void describe(AttentionWeights& op, Visitor& visitor) {
  visitor.other(op.dots);
  visitor.activations(op.weights);
  visitor.size(op.keys);
}

template <class Visitor>
__host__ __device__ void describe(AttentionWeightsBackward& op, Visitor& visitor) {
  describe(op.forward, visitor);
  visitor.activations(op.out);
  visitor.activations(op.d_out);
  visitor.other(op.d_weights);
  visitor.activations(op.d_scores);
  visitor.size(op.head_size);
}

// The scores of one head of one query. Columns are counted in 32 bits, which is much faster.
class ScoreRow {
 public:
  __device__ ScoreRow(const AttentionWeights& op, unsigned row)
      : op_(op),
        start_(row * op.keys),
        inner_scale_(op.scores.softcap > 0 ? op.scores.scale / op.scores.softcap
                                           : op.scores.scale) {
    const unsigned sharing = static_cast<unsigned>(op.heads) / static_cast<unsigned>(op.kv_heads);
    const auto queries = static_cast<unsigned>(op.queries);
    const unsigned query = row / sharing % queries;
    const unsigned head = row / sharing / queries * sharing + row % sharing;
    index_ = query * op.heads + head;
    last_key_ = static_cast<int>(op.own_key + query);
    const int position = op.positions != nullptr ? op.positions[query] : last_key_;
    sequence_start_ = last_key_ - position;
    keys_seen_ = position < op.scores.window ? position + 1 : static_cast<int>(op.scores.window);
    if (op.dropout.row_keys == nullptr) return;
    const int64_t key = op.dropout.row_keys[query] + (op.dropout.first + head) * kKeyStepOfAHead;
    dropout_key_ = scramble(static_cast<unsigned>(key) ^ op.dropout.key);
  }

  // The row's place in an array [queries, heads].
  __device__ int64_t index() const { return index_; }

  __device__ Chunk load_fp32(Array matrix, int64_t column) const {
    matrix.dtype = DType::kFp32;
    return load(advance(matrix, start_), column, op_.keys);
  }

  __device__ void write(Array matrix, int64_t column, const Chunk& values) const {
    store(advance(matrix, start_), column, op_.keys, values);
  }

  // The scores before masking, and as fractions of the cap if there is one.
  __device__ Chunk relative_scores(int64_t column) const {
    Chunk scores = load_fp32(op_.dots, column) * inner_scale_;
    if (op_.scores.softcap > 0) {
      for (int k = 0; k < kChunk; ++k) scores[k] = tanhf(scores[k]);
    }
    return scores;
  }

  __device__ Chunk masked(Chunk relative, int64_t column) const {
    const float unit = op_.scores.softcap > 0 ? op_.scores.softcap : 1;
    for (int k = 0; k < kChunk; ++k) {
      // The distance to a later key wraps around.
      const auto distance = static_cast<unsigned>(last_key_ - static_cast<int>(column) - k);
      relative[k] = distance < keys_seen_ ? relative[k] * unit : -INFINITY;
    }
    return relative;
  }

  // What dropout multiplies the weights by.
  __device__ Chunk kept(int64_t column) const {
    Chunk factors = {{1, 1, 1, 1, 1, 1, 1, 1}};
    if (op_.dropout.row_keys == nullptr) return factors;
    for (int k = 0; k < kChunk; ++k) {
      const auto position = static_cast<unsigned>(column + k - sequence_start_);
      factors[k] =
          scramble(dropout_key_ ^ position) < op_.dropout.threshold ? 0 : op_.dropout.scale;
    }
    return factors;
  }

 private:
  const AttentionWeights& op_;
  int64_t start_;
  float inner_scale_;
  int64_t index_ = 0;
  int last_key_ = 0;
  int sequence_start_ = 0;  // the column of the sequence's first key, which may be negative
  unsigned keys_seen_ = 0;
  unsigned dropout_key_ = 0;
};

__device__ inline Chunk shifted_exp(Chunk scores, float shift) {
  for (int k = 0; k < kChunk; ++k) scores[k] = expf(scores[k] - shift);
  return scores;
}

template <Format Promised>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 4))
    attention_weights_kernel(const AttentionWeights given) {
  const AttentionWeights op = specialized<Promised>(given);
  if (ScoreTeam::item() >= op.queries * op.heads) return;
  const ScoreRow row(op, ScoreTeam::item());

  // The start is finite so that a thread that sees no key contributes 0, not NaN.
  float most = -FLT_MAX;
  float sum = 0;
  ScoreTeam::for_each_chunk(op.keys, [&](int64_t i) {
    const Chunk scores = row.masked(row.relative_scores(i), i);
    const float before = most;
    for (int k = 0; k < kChunk; ++k) most = fmaxf(most, scores[k]);
    sum *= expf(before - most);
    for (int k = 0; k < kChunk; ++k) sum += expf(scores[k] - most);
  });
  float shift = most;
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    shift = fmaxf(shift, __shfl_xor_sync(0xFFFFFFFFU, shift, distance));
  sum = ScoreTeam::sum(sum * expf(most - shift));
  if (ScoreTeam::offset() == 0) op.log_sum_exps[row.index()] = shift + logf(sum);

  const float inverse_sum = 1 / sum;
  ScoreTeam::for_each_chunk(op.keys, [&](int64_t i) {
    const Chunk softmax = shifted_exp(row.masked(row.relative_scores(i), i), shift) * inverse_sum;
    row.write(op.weights, i, softmax * row.kept(i));
  });
}

inline void attention_weights(const AttentionWeights& op) {
  launch(is_aligned_bf16(op) ? attention_weights_kernel<Format::kAlignedBf16>
                             : attention_weights_kernel<Format::kAny>,
         ScoreTeam::blocks_for(op.queries * op.heads), kThreads, op);
}

template <Format Promised>
__global__ void __launch_bounds__(kThreads, least_blocks(Promised, 2, 4))
    attention_weights_backward_kernel(const AttentionWeightsBackward given) {
  const AttentionWeightsBackward backward = specialized<Promised>(given);
  const AttentionWeights& op = backward.forward;
  if (ScoreTeam::item() >= op.queries * op.heads) return;
  const ScoreRow row(op, ScoreTeam::item());
  const float log_sum_exp = op.log_sum_exps[row.index()];

  // This equals the sum of the weights times their gradients, and saves a pass over the row.
  float along_out = 0;
  const int64_t size = backward.head_size;
  ScoreTeam::for_each_chunk(size, [&](int64_t i) {
    const Chunk terms = load(advance(backward.out, row.index() * size), i, size) *
                        load(advance(backward.d_out, row.index() * size), i, size);
    for (int k = 0; k < kChunk; ++k) along_out += terms[k];
  });
  along_out = ScoreTeam::sum(along_out);

  const float curvature = op.scores.softcap > 0 ? 1 : 0;
  ScoreTeam::for_each_chunk(op.keys, [&](int64_t i) {
    Chunk gradient = row.load_fp32(backward.d_weights, i);
    const Chunk relative = row.relative_scores(i);
    const Chunk softmax = shifted_exp(row.masked(relative, i), log_sum_exp);
    const Chunk kept = row.kept(i);
    for (int k = 0; k < kChunk; ++k) {
      const float slope = 1 - curvature * relative[k] * relative[k];
      gradient[k] = (gradient[k] * kept[k] - along_out) * softmax[k] * slope;
    }
    row.write(op.weights, i, softmax * kept);
    row.write(backward.d_scores, i, gradient);
  });
}

inline void attention_weights_backward(const AttentionWeightsBackward& op) {
  launch(is_aligned_bf16(op) ? attention_weights_backward_kernel<Format::kAlignedBf16>
                             : attention_weights_backward_kernel<Format::kAny>,
         ScoreTeam::blocks_for(op.forward.queries * op.forward.heads), kThreads, op);
}

}  // namespace zerotrain::cuda
