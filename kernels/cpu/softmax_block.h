// Attention's work between its two matmuls, on one block of scores. A row is a key and a column is
// a query, so every query keeps to its lane and nothing is summed across a register.
#pragma once

#include "kernels/cpu/noise.h"
#include "kernels/cpu/tile.h"

namespace zerotrain::ZEROTRAIN_ISA {

// A block has this many queries, and at most this many keys. Its scores stay in the first-level
// cache.
constexpr int64_t kBlock = 64;
constexpr int64_t kBlockVectors = kBlock / kLanes;
static_assert(kBlock % kTileColumns == 0);

// A weight that is about to be rounded to bf16 needs only four digits.
template <int Depth>
Floats softmax_weight(Floats exponent) {
#ifdef __AVX512BF16__
  if constexpr (Depth == 2) {
    const Floats power = exponent * 1.44269504F;
    const Floats f =
        _mm512_maskz_reduce_ps(0xFFFF, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(
        0xFFFF, 0.99992522F + f * (0.69583356F + f * (0.22606716F + f * 0.07802452F)), power);
  }
#endif
  return exp(exponent);
}

// The dropout of one head's weights, for a block of queries.
struct QueryDropout {
  DropoutMask mask;
  Words rows[kBlockVectors];

  Floats factors(int64_t key, int vector) const {
    return dropout_factors(mask, rows[vector], Words{} + static_cast<uint32_t>(key));
  }
};

// The dot products of a block's keys and queries. They stay unscaled.
struct ScoreBlock {
  Matrix scores;
  int64_t keys;
  AttentionScores rule;
  int64_t first_key;
  const QueryDropout* dropout;  // may be null
};

// cap * tanh(scores / cap)
inline Floats soft_capped(Floats scores, float cap) {
  return cap - 2 * cap / (exp(scores * (2 / cap)) + 1.0F);
}

inline void softcap_scores(ScoreBlock block) {
  if (block.rule.softcap == 0) return;
  const float softcap = block.rule.softcap / block.rule.scale;
  for (int64_t key = 0; key < block.keys; ++key) {
    for (int64_t query = 0; query < kBlock; query += kLanes) {
      Floats& scores = block.scores.vector(key, query);
      scores = soft_capped(scores, softcap);
    }
  }
}

// The derivative of a scaled score by its dot product. It is finite for a masked score too.
inline Floats slopes_at(Floats scores, AttentionScores rule) {
  if (rule.softcap == 0) return splat(rule.scale);
  const Floats tanh = scores * (rule.scale / rule.softcap);
  return larger(1.0F - tanh * tanh, Floats{}) * rule.scale;
}

// Writes minus infinity for keys after the query or before its sliding window. The first query is
// `lead` tokens after the first key.
inline void hide_unseen(ScoreBlock block, int64_t lead) {
  if (lead >= kBlock && lead + kBlock <= block.rule.window) return;
  const auto window = static_cast<uint32_t>(smaller<int64_t>(block.rule.window, INT32_MAX));
  for (int64_t key = 0; key < block.keys; ++key) {
    for (int64_t query = 0; query < kBlock; query += kLanes) {
      // A negative distance wraps, and so lies outside the window as well.
      const Words distances = lane_numbers() + static_cast<uint32_t>(lead + query - key);
      Floats& scores = block.scores.vector(key, query);
      scores = distances < window ? scores : splat(-kInfinity);
    }
  }
}

// An online softmax, which sees its keys a block at a time. Weights are relative to the highest
// score so far.
class RunningSoftmax {
 public:
  // The shifts start finite, since a sliding window may hide all of the first block from a query.
  RunningSoftmax() {
    for (Floats& shift : shifts_) shift = splat(-__FLT_MAX__);
  }

  // Turns the scores into weights, packed down, and rescales the rows of `mixed` to go with them.
  template <int Depth>
  void weigh(ScoreBlock block, Matrix mixed, int64_t head_size) {
    Floats most[kBlockVectors];
    for (Floats& each : most) each = splat(-kInfinity);
    for (int64_t key = 0; key < block.keys; ++key) {
      for (int v = 0; v < kBlockVectors; ++v)
        most[v] = larger(block.scores.vector(key, v * kLanes), most[v]);
    }
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats shift = larger(most[v] * block.rule.scale, shifts_[v]);
      const Floats decay = exp(shifts_[v] - shift);
      for (int64_t i = 0; i < head_size; ++i) mixed.vector(i, v * kLanes) *= decay;
      Floats sum = sums_[v] * decay;
      for (int64_t key = 0; key < block.keys; key += Depth) {
        Floats weights[Depth];
        for (int d = 0; d < Depth; ++d) {
          const Floats scores = block.scores.vector(key + d, v * kLanes);
          weights[d] = softmax_weight<Depth>(scores * block.rule.scale - shift);
          sum += weights[d];
          if (block.dropout != nullptr)
            weights[d] *= block.dropout->factors(block.first_key + key + d, v);
        }
        block.scores.vector(key / Depth, v * kLanes) = pack_down<Depth>(weights);
      }
      shifts_[v] = shift;
      sums_[v] = sum;
    }
  }

  void normalize(Matrix mixed, int64_t head_size) const {
    for (int v = 0; v < kBlockVectors; ++v) {
      const Floats inverse = 1.0F / sums_[v];
      for (int64_t i = 0; i < head_size; ++i) mixed.vector(i, v * kLanes) *= inverse;
    }
  }

  float log_sum_exp_of(int64_t query) const {
    return shifts_[query / kLanes][query % kLanes] +
           __builtin_logf(sums_[query / kLanes][query % kLanes]);
  }

 private:
  Floats shifts_[kBlockVectors];
  Floats sums_[kBlockVectors] = {};
};

// What backward knows of a block's queries.
struct SoftmaxSummary {
  Floats log_sum_exps[kBlockVectors];
  Floats mean_gradients[kBlockVectors];  // the weighted mean of their weights' gradients
};

// Turns the scores into weights, and `gradients` from the weights' gradients into the scores'
// gradients, both packed across. `gradients_down` gets the scores' gradients as well, packed down.
template <int Depth>
void through_softmax(ScoreBlock block, const SoftmaxSummary summary, Matrix gradients,
                     Matrix gradients_down) {
  for (int64_t key = 0; key < block.keys; key += Depth) {
    for (int v = 0; v < kBlockVectors; ++v) {
      const int64_t query = v * kLanes;
      Floats d_scores[Depth];
      for (int d = 0; d < Depth; ++d) {
        const Floats scores = block.scores.vector(key + d, query);
        Floats weights = softmax_weight<Depth>(scores * block.rule.scale - summary.log_sum_exps[v]);
        const Floats slopes = weights * slopes_at(scores, block.rule);
        Floats d_weights = gradients.vector(key + d, query);
        if (block.dropout != nullptr) {
          const Floats factors = block.dropout->factors(block.first_key + key + d, v);
          weights *= factors;
          d_weights *= factors;
        }
        d_scores[d] = (d_weights - summary.mean_gradients[v]) * slopes;
        pack_across<Depth>(block.scores, key + d, query, weights);
        pack_across<Depth>(gradients, key + d, query, d_scores[d]);
      }
      gradients_down.vector(key / Depth, query) = pack_down<Depth>(d_scores);
    }
  }
}

}  // namespace zerotrain::ZEROTRAIN_ISA
