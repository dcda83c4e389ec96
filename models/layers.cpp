#include "models/layers.h"

#include <ATen/TensorOperators.h>

#include "core/error.h"
#include "kernels/linear.h"
#include "models/tensor_parallel.h"

namespace zerotrain {
namespace {

// A fused parameter goes by its first piece.
Parameter from_pieces(std::vector<Slice> pieces, Shape shape) {
  std::string name = pieces.front().tensor;
  return {std::move(name), std::move(shape), std::move(pieces)};
}

int64_t output_count(const Linear::Spec& spec) {
  int64_t count = 0;
  for (const Projection& projection : spec.projections) count += projection.outputs.size();
  return count;
}

Parameter out_in_weight(const Linear::Spec& spec) {
  std::vector<Slice> pieces;
  for (const Projection& projection : spec.projections) {
    const Shape shape = {projection.module_outputs, spec.module_inputs};
    const Box box = spec.inputs.size() < spec.module_inputs
                        ? Box::along(shape, 1, spec.inputs)
                        : Box::along(shape, 0, projection.outputs);
    pieces.push_back(Slice::of_box(projection.module + ".weight", shape, box));
  }
  return from_pieces(std::move(pieces), {output_count(spec), spec.inputs.size()});
}

// Outputs are columns here, so the projections interleave row by row. They are always equal parts
// of one module, which makes them a single box.
Parameter in_out_weight(const Linear::Spec& spec) {
  const Projection& first = spec.projections.front();
  const Shape shape = {spec.module_inputs, first.module_outputs};
  const int64_t parts = std::ssize(spec.projections);
  ZEROTRAIN_ASSERT(first.module == spec.projections.back().module);
  const Box box = output_count(spec) == first.module_outputs
                      ? Box::along(shape, 0, spec.inputs)
                      : Box::along({spec.module_inputs * parts, first.module_outputs / parts}, 1,
                                   first.outputs);
  return from_pieces({Slice::of_box(first.module + ".weight", shape, box)},
                     {spec.inputs.size(), output_count(spec)});
}

Parameter bias_of(const Linear::Spec& spec) {
  std::vector<Slice> pieces;
  for (const Projection& projection : spec.projections) {
    const Shape shape = {projection.module_outputs};
    pieces.push_back(Slice::of_box(projection.module + ".bias", shape,
                                   Box::along(shape, 0, projection.outputs)));
  }
  Parameter bias = from_pieces(std::move(pieces), {output_count(spec)});
  bias.bias_or_norm = true;
  return bias;
}

}  // namespace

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

Linear::Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec)
    : layout_(blueprint.architecture.weight_layout),
      row_split_(spec.inputs.size() < spec.module_inputs) {
  Parameter weight = layout_ == WeightLayout::kOutIn ? out_in_weight(spec) : in_out_weight(spec);
  weight.initializer.deviation = spec.deviation;
  weight.replication = spec.replication;
  weight_ = parameters.add(std::move(weight));
  if (spec.bias) {
    Parameter bias = bias_of(spec);
    bias.replication = row_split_ ? blueprint.plan.replicated() : spec.replication;
    bias_ = parameters.add(std::move(bias));
  }
}

at::Tensor Linear::operator()(const Tensors& weights, const at::Tensor& x,
                              const BlockContext& context) const {
  if (!row_split_) return project(x, weight_.in(weights), bias_.in(weights), layout_);
  const at::Tensor sum =
      leave_split_region(project(x, weight_.in(weights), {}, layout_), context.tensor_group);
  return bias_ ? sum + bias_.in(weights) : sum;
}

}  // namespace zerotrain
