#include "models/sublayers/expert_projection.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>

#include "core/text.h"
#include "kernels/embedding.h"

namespace zerotrain {

// What this rank holds of each expert's matrix.
struct ExpertProjection::Part {
  int64_t own_outputs() const { return runs * of_run.size(); }
  bool has_all_inputs() const { return own_inputs.size() == inputs; }
  bool has_all_outputs() const { return own_outputs() == outputs; }

  // Its outputs in a tensor that has `after` elements for each, `before` times over.
  Box outputs_in(int64_t before, int64_t after) const {
    return Box::along({before * runs, outputs / runs, after}, 1, of_run);
  }
  Box inputs_in(int64_t before, int64_t after) const {
    return Box::along({before, inputs, after}, 1, own_inputs);
  }

  // Of a tensor that is `cut` with the weight, or else gets a term of its gradient on every rank.
  Replication replication(bool cut) const {
    Replication whole = on_every_rank;
    whole.partial_gradient = !has_all_inputs() || !has_all_outputs();
    return cut ? Replication{} : whole;
  }

  std::string tensor;
  int64_t experts;
  int64_t inputs;
  int64_t outputs;
  Range own_inputs;
  int64_t runs;  // of the outputs, each of which is shared out
  Range of_run;
  Replication on_every_rank;
};

ExpertProjection::ExpertProjection(const Blueprint& blueprint, ParameterList& parameters,
                                   const MoeSpec& spec, const std::string& prefix, Side side,
                                   Range share)
    : layout_(spec.layout) {
  const int64_t width = blueprint.architecture.hidden_size;
  const auto& [gate, up, down] = blueprint.architecture.names.of_an_expert;
  const auto named = [&](std::string_view name) {
    return formatted("{}{}.{}", prefix, spec.module, name);
  };
  const int64_t runs = layout_ == WeightLayout::kOutIn ? 2 : 1;
  const Replication replicated = blueprint.plan.replicated();
  const Part part = side == Side::kInput ? Part{named(kExpertsInput),       spec.count, width,
                                                2 * spec.intermediate_size, {0, width}, runs,
                                                share.scaled(2 / runs),     replicated}
                                         : Part{named(kExpertsOutput),
                                                spec.count,
                                                spec.intermediate_size,
                                                width,
                                                share,
                                                1,
                                                {0, width},
                                                replicated};
  add_weight(blueprint, parameters, part);
  if (spec.bias) add_bias(blueprint, parameters, part);
  const LoraOptions* lora = blueprint.tuning.adapter_for_experts(
      part.tensor,
      side == Side::kInput ? std::vector{named(gate), named(up)} : std::vector{named(down)});
  if (lora != nullptr) add_adapter(parameters, part, *lora);
}

void ExpertProjection::add_weight(const Blueprint& blueprint, ParameterList& parameters,
                                  const Part& part) {
  const bool outputs_first = layout_ == WeightLayout::kOutIn;
  const auto shape = [&](int64_t outputs, int64_t inputs) {
    return outputs_first ? Shape{part.experts, outputs, inputs}
                         : Shape{part.experts, inputs, outputs};
  };
  Box box = outputs_first ? part.outputs_in(part.experts, part.inputs)
                          : part.outputs_in(part.experts * part.inputs, 1);
  if (!part.has_all_inputs()) {
    box = outputs_first ? part.inputs_in(part.experts * part.outputs, 1)
                        : part.inputs_in(part.experts, part.outputs);
  }
  Parameter weight{part.tensor, shape(part.own_outputs(), part.own_inputs.size())};
  weight.pieces = {Slice::of_box(part.tensor, shape(part.outputs, part.inputs), box)};
  weight.initializer.deviation = blueprint.architecture.initial_deviation;
  weight.replication = part.replication(!part.has_all_inputs() || !part.has_all_outputs());
  weight.trainable = blueprint.tuning.trains(part.tensor);
  weight.quantized = blueprint.tuning.quantizes(part.tensor);
  weight.overwrites_gradient = true;
  if (weight.trainable) trained_size_ = weight.size();
  flops_per_row_ = matmul_flops(weight.size() / part.experts, weight.trainable);
  weight_ = parameters.add(std::move(weight));
}

void ExpertProjection::add_bias(const Blueprint& blueprint, ParameterList& parameters,
                                const Part& part) {
  Parameter bias{part.tensor + "_bias", {part.experts, part.own_outputs()}};
  bias.pieces = {
      Slice::of_box(bias.name, {part.experts, part.outputs}, part.outputs_in(part.experts, 1))};
  bias.replication = part.replication(!part.has_all_outputs());
  bias.trainable = blueprint.tuning.trains(bias.name);
  bias.bias_or_norm = true;
  const ParameterList::Handle handle = parameters.add(std::move(bias));
  if (part.has_all_inputs() || part.on_every_rank.primary) bias_ = handle;
}

// As in PEFT, down is [experts, rank, inputs] and up [outputs, rank, experts], each as a matrix.
void ExpertProjection::add_adapter(ParameterList& parameters, const Part& part,
                                   const LoraOptions& lora) {
  adapter_rank_ =
      lora.rank * (lora.doubles_fused_rank && part.tensor.ends_with(kExpertsInput) ? 2 : 1);
  adapter_scale_ = lora.scale_of(part.tensor);
  flops_per_row_ +=
      matmul_flops(adapter_rank_ * (part.own_inputs.size() + part.own_outputs()), true);
  const int64_t ranks = part.experts * adapter_rank_;
  Parameter down{formatted("{}{}", part.tensor, kLoraDown),
                 {part.experts, adapter_rank_, part.own_inputs.size()}};
  down.pieces = {Slice::of_box(down.name, {ranks, part.inputs}, part.inputs_in(ranks, 1))};
  down.initializer = {.deviation = 1 / std::sqrt(3 * part.inputs), .uniform = true};
  down.replication = part.replication(!part.has_all_inputs());
  down_ = parameters.add(std::move(down));

  Parameter up{formatted("{}{}", part.tensor, kLoraUp),
               {part.own_outputs(), adapter_rank_, part.experts}};
  up.pieces = {Slice::of_box(up.name, {part.outputs, ranks}, part.outputs_in(1, ranks))};
  up.replication = part.replication(!part.has_all_outputs());
  up_ = parameters.add(std::move(up));
}

at::Tensor ExpertProjection::adapter_term(const Tensors& weights, const Features& x,
                                          const Groups& groups) const {
  at::Tensor down = down_.in(weights);
  at::Tensor up = up_.in(weights).permute({2, 0, 1}) * adapter_scale_;
  if (const int64_t missing = round_up(adapter_rank_, kGroupedAlignment) - adapter_rank_;
      missing > 0 && groups.are_multiplied_at_once()) {
    down = at::constant_pad_nd(down, {0, 0, 0, missing});
    up = at::constant_pad_nd(up, {0, missing});
  }
  return project_groups({project_groups(x, down, WeightLayout::kOutIn, groups)}, up.contiguous(),
                        WeightLayout::kOutIn, groups);
}

at::Tensor ExpertProjection::operator()(const Tensors& weights, const Features& x,
                                        const RoutedTokens& choices,
                                        const ForwardContext& context) const {
  const at::Tensor y = project_groups(x, weight_.in(weights), layout_, choices.groups);
  if (bias_) y.add_(look_up_rows(context.kernels, bias_.in(weights), choices.sorted_ids));
  if (down_) y.add_(adapter_term(weights, x, choices.groups));
  return y;
}

}  // namespace zerotrain
