// The parts that blocks are made of. Each declares its parameters when it is built, and remembers
// where to find them among the block's weights.
#pragma once

#include "kernels/dropout.h"
#include "kernels/linear.h"
#include "kernels/norm.h"
#include "models/cost.h"
#include "models/forward_context.h"
#include "models/lora/tuning_plan.h"
#include "models/parallel/parallelism.h"
#include "models/spec/architecture.h"

namespace zerotrain {

// What all blocks of one model are built from.
struct Blueprint {
  const Architecture& architecture;
  TensorParallelPlan& plan;
  TuningPlan& tuning;
  MeshPosition position;
};

class ParameterList {
 public:
  // A parameter's index among the block's weights. An empty handle gives an undefined tensor.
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

// A place in the model where dropout is applied.
class DropoutSite {
 public:
  DropoutSite() = default;
  // `first` is the index of this rank's first column or head.
  DropoutSite(double rate, std::string_view name, int64_t first = 0);

  explicit operator bool() const { return rate_ > 0; }
  // The dropout to apply in this call. Its rate is 0 outside training.
  Dropout in(const ForwardContext& context) const;
  at::Tensor operator()(const at::Tensor& x, const ForwardContext& context) const {
    return drop(context.kernels, x, in(context));
  }

 private:
  double rate_ = 0;
  uint64_t key_ = 0;
  int64_t first_ = 0;
};

class Norm {
 public:
  struct Spec {
    std::string module;
    int64_t size = 0;
    Replication replication;
    std::optional<double> weight_offset;  // overrides Architecture::norm_weight_offset
    const char* suffix = ".weight";
    std::optional<double> epsilon;  // overrides Architecture::norm_epsilon
    std::optional<Range> local;     // this tensor-parallel rank's part, if it has not all of it
  };

  Norm(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  // A norm over the hidden size, replicated on every tensor-parallel rank.
  Norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module);

  const NormSettings& settings() const { return settings_; }
  at::Tensor weight_in(const Tensors& weights) const { return weight_.in(weights); }

  // Normalises x + addend.
  Normalized operator()(const Tensors& weights, const at::Tensor& x, const Addend& addend,
                        const ForwardContext& context, bool also_in_fp8 = false) const;
  // Makes the norm's result the input of a projection. With elementwise recomputation, backward
  // normalises again and the result is not saved.
  ProjectionInput as_projection_input(const Normalized& normalized, const Tensors& weights,
                                      const ForwardContext& context) const;

 private:
  NormSettings settings_;
  ParameterList::Handle weight_;
  ParameterList::Handle bias_;
};

// The norm `module` of a decoder layer, or nothing if `module` is empty.
std::optional<Norm> norm_in_layer(const Blueprint& blueprint, ParameterList& parameters,
                                  int64_t layer, const std::string& module);

inline at::Tensor normalized_if(const std::optional<Norm>& norm, const Tensors& weights,
                                const at::Tensor& x, const ForwardContext& context) {
  return norm ? (*norm)(weights, x, {}, context).out : x;
}

}  // namespace zerotrain
