// The parts that blocks are made of. Each declares its parameters when it is built, and remembers
// where to find them among the block's weights.
#pragma once

#include "kernels/norm.h"
#include "models/architecture.h"
#include "models/block.h"
#include "models/split_plan.h"

namespace zerotrain {

// What all blocks of one model are built from.
struct Blueprint {
  const Architecture& architecture;
  SplitPlan& plan;
};

class ParameterList {
 public:
  // A parameter's place among the weights. The default is none.
  class Handle {
   public:
    at::Tensor in(const Tensors& weights) const { return index_ ? weights[*index_] : at::Tensor(); }
    explicit operator bool() const { return index_.has_value(); }

   private:
    friend class ParameterList;
    std::optional<size_t> index_;
  };

  Handle add(Parameter parameter);
  std::span<const Parameter> all() const { return parameters_; }

 private:
  std::vector<Parameter> parameters_;
};

class Norm {
 public:
  Norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module);

  // Of x + addend; `addend` may be undefined.
  Normalized operator()(const Tensors& weights, const at::Tensor& x, const at::Tensor& addend,
                        const BlockContext& context) const;

 private:
  NormKind kind_;
  double epsilon_;
  ParameterList::Handle weight_;
  ParameterList::Handle bias_;
};

// Some of the outputs of one of the model's linear modules.
struct Projection {
  std::string module;
  int64_t module_outputs = 0;
  Range outputs;
};

// One GEMM. Its outputs are those of its projections, side by side.
class Linear {
 public:
  struct Spec {
    std::vector<Projection> projections;
    int64_t module_inputs = 0;
    Range inputs;  // fewer than all of them in a row split
    bool bias = false;
    double deviation = 0;
    Replication replication;
  };

  Linear() = default;
  Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);

  // A row split returns the sum over the ranks.
  at::Tensor operator()(const Tensors& weights, const at::Tensor& x,
                        const BlockContext& context) const;

 private:
  WeightLayout layout_ = WeightLayout::kOutIn;
  bool row_split_ = false;
  ParameterList::Handle weight_;
  ParameterList::Handle bias_;
};

}  // namespace zerotrain
