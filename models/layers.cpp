#include "models/layers.h"

namespace zerotrain {

ParameterList::Handle ParameterList::add(Parameter parameter) {
  Handle handle;
  handle.index_ = parameters_.size();
  parameters_.push_back(std::move(parameter));
  return handle;
}

Norm::Norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module)
    : kind_(blueprint.architecture.norm), epsilon_(blueprint.architecture.norm_epsilon) {
  blueprint.plan.splits({{{module + ".weight"}, Split::kNone}});
  const auto add = [&](const char* suffix, double initial_value) {
    Parameter parameter =
        Parameter::whole(module + suffix, {blueprint.architecture.width}, {.mean = initial_value});
    parameter.replication = blueprint.plan.replicated();
    parameter.trainable = blueprint.tuning.trains(parameter.name);
    parameter.bias_or_norm = true;
    return parameters.add(std::move(parameter));
  };
  weight_ = add(".weight", 1);
  if (kind_ == NormKind::kLayer) bias_ = add(".bias", 0);
}

Normalized Norm::operator()(const Tensors& weights, const at::Tensor& x, const at::Tensor& addend,
                            const BlockContext& context) const {
  return add_and_normalize(context.kernels, x, addend, weight_.in(weights), bias_.in(weights),
                           kind_, epsilon_);
}

Features Norm::features_of(const Normalized& normalized, const Tensors& weights,
                           const BlockContext& context) const {
  if (!context.recompute_elementwise) return {normalized.out};
  return {normalized.out, [this, weights, sum = normalized.sum.detach(), &context] {
            return (*this)(weights, sum, {}, context).out;
          }};
}

}  // namespace zerotrain
