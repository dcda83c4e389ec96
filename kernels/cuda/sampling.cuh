// The CUDA kernel that samples tokens, with a block for each row.
#pragma once

#include "kernels/cuda/noise.cuh"
#include "kernels/decoding/ops.h"

namespace zerotrain::cuda {

// All threads of the block must make the same calls.
class TokenRace {
 public:
  __device__ TokenRace(const SampleTokens& op, int64_t row)
      : op_(op),
        scores_(advance({op.scores.data}, row * op.columns)),
        key_(static_cast<uint64_t>(op.keys[row])),
        floor_(op.floors != nullptr ? op.floors[row] : -INFINITY),
        inverse_temperature_(1 / op.temperature) {
    float most = -INFINITY;
    for_each_chunk_of_block(op.columns, [&](int64_t i) {
      const Chunk scores = load(scores_, i, op.columns, -INFINITY);
      for (int k = 0; k < kChunk; ++k) most = fmaxf(most, scores[k]);
    });
    best_ = block_max(most);
  }

  // If top-p leaves the winner out, it leaves out all that are no likelier, so the rest race again.
  __device__ int64_t run() const {
    const float allowed = op_.top_p < 1 ? op_.top_p * weight_above(0) : 0;
    for (float least = 0;;) {
      const int64_t winner = winner_above(least);
      if (op_.top_p >= 1) return winner;
      least = weight_of(load_one(scores_, winner));
      if (!(weight_above(least) >= allowed && least < 1 && least > 0)) return winner;
    }
  }

 private:
  __device__ float weight_of(float score) const {
    return score >= floor_ ? fast_exp((score - best_) * inverse_temperature_) : 0;
  }

  // Calls visit(token, weight) for this thread's tokens that weigh more than `least`.
  template <class Visit>
  __device__ void for_each_above(float least, Visit visit) const {
    for_each_chunk_of_block(op_.columns, [&](int64_t i) {
      const Chunk scores = load(scores_, i, op_.columns, -INFINITY);
      for (int k = 0; k < kChunk; ++k) {
        if (const float weight = weight_of(scores[k]); weight > least)
          visit(static_cast<unsigned>(i + k), weight);
      }
    });
  }

  __device__ float weight_above(float least) const {
    float sum = 0;
    for_each_above(least, [&](unsigned /*token*/, float weight) { sum += weight; });
    return block_sum(sum);
  }

  // A time is at least its uniform number, so few tokens need their logarithm.
  __device__ int64_t winner_above(float least) const {
    unsigned winner = 0;
    float speed = 0;
    for_each_above(least, [&](unsigned token, float weight) {
      const unsigned bits = scramble(scramble(token ^ static_cast<unsigned>(key_)) ^
                                     static_cast<unsigned>(key_ >> 32));
      const float uniform =
          fminf((static_cast<float>(bits >> 1) + 0.5F) * kUniformStep, kMostUniform);
      if (weight < op_.min_p || weight <= speed * uniform) return;
      const float own = weight / -log1pf(-uniform);
      if (own > speed) winner = token;
      speed = fmaxf(speed, own);
    });
    // The bits of a token's id order as floats do, and in this range they are normal numbers.
    constexpr unsigned kOne = 0x3F800000;
    const bool is_fastest = speed == block_max(speed);
    return __float_as_uint(-block_max(is_fastest ? -__uint_as_float(kOne + winner) : -INFINITY)) -
           kOne;
  }

  const SampleTokens& op_;
  Array scores_;
  uint64_t key_;
  float floor_;
  float inverse_temperature_;
  float best_ = 0;
};

__global__ void __launch_bounds__(kThreads) sample_tokens_kernel(const SampleTokens op) {
  const int64_t token = TokenRace(op, blockIdx.x).run();
  if (threadIdx.x == 0) op.tokens[blockIdx.x] = token;
}

inline void sample_tokens(const SampleTokens& op) {
  launch(sample_tokens_kernel, static_cast<unsigned>(op.rows), kThreads, op);
}

}  // namespace zerotrain::cuda
