#include "models/block_parts.h"

#include "core/random.h"

namespace zerotrain {

ParameterList::Handle ParameterList::add(Parameter parameter) {
  // Parts of one tensor that are treated differently need distinct names, since equal names mean
  // one shared parameter.
  while (std::ranges::count(parameters_, parameter.name, &Parameter::name) > 0)
    parameter.name += "+";
  Handle handle;
  handle.index_ = parameters_.size();
  parameters_.push_back(std::move(parameter));
  return handle;
}

DropoutSite::DropoutSite(double rate, std::string_view name, int64_t first)
    : rate_(rate), key_(KeyedRandom(0).with(name).bits(0)), first_(first) {}

Dropout DropoutSite::in(const ForwardContext& context) const {
  if (rate_ == 0 || !context.training) return {};
  return {rate_, KeyedRandom(context.dropout_key).bits(key_), context.batch.dropout_keys, first_,
          context.batch.dropout_key};
}

Norm::Norm(const Blueprint& blueprint, ParameterList& parameters, const std::string& module)
    : Norm(blueprint, parameters,
           Spec{module, blueprint.architecture.hidden_size, blueprint.plan.replicated()}) {}

Norm::Norm(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec)
    : settings_{blueprint.architecture.norm,
                spec.epsilon.value_or(blueprint.architecture.norm_epsilon),
                spec.weight_offset.value_or(blueprint.architecture.norm_weight_offset)} {
  blueprint.plan.partitions({{{spec.module + spec.suffix}, PartitionType::kNone}});
  const auto add = [&](const char* suffix, double initial_value) {
    Parameter parameter =
        Parameter::whole(spec.module + suffix, {spec.size}, {.mean = initial_value});
    if (spec.local) {
      parameter.shape = {spec.local->size()};
      parameter.pieces[0] = parameter.pieces[0].subslice(*spec.local);
    }
    parameter.replication = spec.replication;
    parameter.trainable = blueprint.tuning.trains(parameter.name);
    parameter.bias_or_norm = true;
    return parameters.add(std::move(parameter));
  };
  weight_ = add(spec.suffix, 1 - settings_.weight_offset);
  if (settings_.kind == NormKind::kLayer) bias_ = add(".bias", 0);
}

Normalized Norm::operator()(const Tensors& weights, const at::Tensor& x, const Addend& addend,
                            const ForwardContext& context, bool also_in_fp8) const {
  return add_and_normalize(context.kernels, x, addend, weight_.in(weights), bias_.in(weights),
                           settings_, also_in_fp8);
}

ProjectionInput Norm::as_projection_input(const Normalized& normalized, const Tensors& weights,
                                          const ForwardContext& context) const {
  ProjectionInput input{normalized.out, nullptr, normalized.fp8};
  if (!context.recompute_elementwise) return input;
  input.rebuild = [this, weights, sum = normalized.kept_sum, &kernels = context.kernels] {
    return add_and_normalize(kernels, sum, {}, weight_.in(weights), bias_.in(weights), settings_)
        .out;
  };
  return input;
}

std::optional<Norm> norm_in_layer(const Blueprint& blueprint, ParameterList& parameters,
                                  int64_t layer, const std::string& module) {
  if (module.empty()) return std::nullopt;
  return Norm(blueprint, parameters, blueprint.architecture.names.of_layer(layer) + module);
}

}  // namespace zerotrain
