#pragma once

#include "models/sublayers/sublayer.h"

namespace zerotrain {

// The first part of attention. Families store their queries, keys and values in several ways
// (AttentionSpec::Inputs), and this gives them all one layout, ready for the head norms and RoPE.
class QkvProjection {
 public:
  struct Result {
    at::Tensor qkv;    // [tokens, query heads, then key heads, then value heads, head_size]
    at::Tensor gates;  // multiplies attention's result; undefined in most families
  };

  // `query` and `key_value` are this rank's parts of the projections' outputs.
  QkvProjection(const AttentionSpec& spec, const SublayerSite& site, const Part& query,
                const Part& key_value, bool tensor_parallel);

  // It reads shared keys and values from `shared`, or leaves its own there for later layers.
  Result operator()(const Tensors& weights, const ProjectionInput& x, Residual& shared,
                    const ForwardContext& context) const;

  const Linear& linear() const { return linear_; }

 private:
  Result arranged(const at::Tensor& projected, const Residual& shared,
                  const ForwardContext& context) const;
  // Serves the families that change some of the heads before the head norms.
  Result adjusted(const at::Tensor& all, const ForwardContext& context) const;
  bool grows_queries(const TokenBatch& batch) const;
  at::Tensor query_growth_at(const at::Tensor& positions) const;

  AttentionSpec spec_;
  int64_t heads_;  // on this rank
  int64_t kv_heads_;
  int64_t neighbouring_pairs_;  // RoPE's pairs, if a pair's elements are adjacent; else 0
  double norm_epsilon_;
  Linear linear_;
};

}  // namespace zerotrain
