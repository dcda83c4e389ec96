// The two halves of a decoder layer. Tensor parallelism gives each rank some of their heads or
// features. The counts of features are for the planner, and are for one token.
#pragma once

#include "models/linear.h"

namespace zerotrain {

class Attention {
 public:
  Attention(const Blueprint& blueprint, ParameterList& parameters, const std::string& prefix,
            int64_t depth);

  // `cache`, if given, holds the keys and values of the sequence so far, and gains the new ones.
  at::Tensor operator()(const Tensors& weights, Features x, const at::Tensor& rotary,
                        Tensors* cache, const BlockContext& context) const;

  int64_t kept_features(int64_t width, const PlannedBatch& batch) const;
  int64_t backward_bytes(const PlannedBatch& batch) const;

 private:
  int64_t mixing_features() const { return (2 * heads_ + 2 * kv_heads_) * head_size_; }
  at::Tensor heads_of(const at::Tensor& projected) const;

  int64_t head_size_;
  AttentionScores scores_;
  bool by_head_;
  int64_t neighbouring_pairs_;  // that rotate; 0 if the pairs lie apart
  bool split_;
  int64_t heads_;  // on this rank
  int64_t kv_heads_;
  Linear input_;
  std::vector<Norm> head_norms_;  // of the queries and the keys, or none
  Linear output_;
  DropoutSite weights_dropout_;
  DropoutSite output_dropout_;
};

class Mlp {
 public:
  Mlp(const Blueprint& blueprint, ParameterList& parameters, const std::string& prefix);

  bool can_add_in_place() const { return output_.can_add_in_place() && !output_dropout_; }
  at::Tensor operator()(const Tensors& weights, Features x, const BlockContext& context,
                        const Onto& onto = {}) const;

  int64_t kept_features(int64_t width, const PlannedBatch& batch) const;
  int64_t backward_features(const PlannedBatch& batch) const;

 private:
  int64_t inner_features() const { return (gated_ ? 2 : 1) * width_; }

  Activation activation_;
  bool gated_;
  bool split_;
  int64_t width_;  // on this rank
  Linear input_;
  Linear output_;
  DropoutSite output_dropout_;
};

}  // namespace zerotrain
