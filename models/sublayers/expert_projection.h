// One projection of all of a layer's experts, with its bias and its adapter.
#pragma once

#include "kernels/experts/routing.h"
#include "models/block_parts.h"

namespace zerotrain {

class ExpertProjection {
 public:
  enum class Side : uint8_t { kInput, kOutput };

  // This rank has `own_experts`, and the range `local` of their intermediate size. Under tensor
  // parallelism, the output projection gives a partial sum, which the caller all-reduces.
  ExpertProjection(const Blueprint& blueprint, ParameterList& parameters, const MoeSpec& spec,
                   const std::string& prefix, Side side, Range own_experts, Range local);

  // The input and the result have a row for each routed token. The result is without the bias, and
  // is not computed if it is `unread`.
  at::Tensor operator()(const Tensors& weights, const ProjectionInput& x, const Groups& groups,
                        bool adapts, bool unread = false) const;
  // [this rank's experts, outputs]. It is undefined if this rank adds no bias.
  at::Tensor bias(const Tensors& weights) const { return bias_ ? bias_.in(weights) : at::Tensor(); }

  bool saves_input() const { return trained_size_ > 0 || adapter_rank_ > 0; }
  int64_t trained_size() const { return trained_size_; }
  // The FLOPs of forward and backward for one token in one expert.
  int64_t flops_per_row() const { return flops_per_row_; }
  int64_t adapter_rank() const { return adapter_rank_; }
  const std::vector<Operations::Matmul>& operations() const { return operations_; }

 private:
  struct Part;

  void add_weight(const Blueprint& blueprint, ParameterList& parameters, const Part& part);
  void add_bias(const Blueprint& blueprint, ParameterList& parameters, const Part& part);
  void add_adapter(ParameterList& parameters, const Part& part, const LoraOptions& lora);
  GroupedAdapter adapter(const Tensors& weights, const Groups& groups) const;

  WeightLayout layout_;
  ParameterList::Handle weight_;
  int64_t trained_size_ = 0;
  ParameterList::Handle bias_;  // empty on a rank that leaves the bias for another rank to add
  ParameterList::Handle lora_a_;
  ParameterList::Handle lora_b_;
  int64_t adapter_rank_ = 0;
  double adapter_scale_ = 1;
  int64_t flops_per_row_ = 0;
  std::vector<Operations::Matmul> operations_;
};

}  // namespace zerotrain
