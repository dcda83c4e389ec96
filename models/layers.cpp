#include "models/layers.h"

#include "core/random.h"
#include "models/token_batch.h"

namespace zerotrain {

ParameterList::Handle ParameterList::add(Parameter parameter) {
  // Parts of one tensor that are treated differently must not pass for one shared parameter.
  while (std::ranges::count(parameters_, parameter.name, &Parameter::name) > 0)
    parameter.name += "+";
  Handle handle;
  handle.index_ = parameters_.size();
  parameters_.push_back(std::move(parameter));
  return handle;
}

DropoutSite::DropoutSite(double rate, std::string_view name, int64_t first)
    : rate_(rate), key_(KeyedRandom(0).with(name).bits(0)), first_(first) {}

Dropout DropoutSite::in(const BlockContext& context) const {
  if (rate_ == 0 || !context.training) return {};
  return {rate_, KeyedRandom(context.dropout_key).bits(key_), context.batch.inputs.at(kTokenKeys),
          first_, context.batch.key};
}

Norm::Norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module)
    : Norm(blueprint, parameters, module, blueprint.architecture.width,
           blueprint.plan.replicated()) {}

Norm::Norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module,
           int64_t width, const Replication& replication)
    : settings_{blueprint.architecture.norm, blueprint.architecture.norm_epsilon,
                blueprint.architecture.norm_weight_offset} {
  blueprint.plan.splits({{{module + ".weight"}, Split::kNone}});
  const auto add = [&](const char* suffix, double initial_value) {
    Parameter parameter = Parameter::whole(module + suffix, {width}, {.mean = initial_value});
    parameter.replication = replication;
    parameter.trainable = blueprint.tuning.trains(parameter.name);
    parameter.bias_or_norm = true;
    return parameters.add(std::move(parameter));
  };
  weight_ = add(".weight", 1 - settings_.weight_offset);
  if (settings_.kind == NormKind::kLayer) bias_ = add(".bias", 0);
}

Normalized Norm::operator()(const Tensors& weights, const at::Tensor& x, const Addend& addend,
                            const BlockContext& context) const {
  return add_and_normalize(context.kernels, x, addend, weight_.in(weights), bias_.in(weights),
                           settings_);
}

Features Norm::features_of(const Normalized& normalized, const Tensors& weights,
                           const BlockContext& context) const {
  if (!context.recompute_elementwise) return {normalized.out};
  return {normalized.out, [this, weights, sum = normalized.kept_sum, &context] {
            return (*this)(weights, sum, {}, context).out;
          }};
}

}  // namespace zerotrain
