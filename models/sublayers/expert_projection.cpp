#include "models/sublayers/expert_projection.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>

#include "core/text.h"

namespace zerotrain {

// What this rank holds of each expert's matrix.
struct ExpertProjection::Part {
  int64_t own_outputs() const { return runs * of_run.size(); }
  bool has_all_inputs() const { return own_inputs.size() == inputs; }
  bool has_all_outputs() const { return own_outputs() == outputs; }

  // This rank's outputs in a tensor that is viewed as [before, outputs, after].
  Box outputs_in(int64_t before, int64_t after) const {
    return Box::along({before * runs, outputs / runs, after}, 1, of_run);
  }
  Box inputs_in(int64_t before, int64_t after) const {
    return Box::along({before, inputs, after}, 1, own_inputs);
  }

  // A tensor that is not `partitioned` with the weight is replicated, and under tensor parallelism
  // each rank computes a partial gradient of it.
  Replication replication(bool partitioned) const {
    Replication of_replica = on_every_rank;
    of_replica.partial_gradient = !has_all_inputs() || !has_all_outputs();
    return partitioned ? Replication{} : of_replica;
  }

  // A parameter that has a matrix or a row for each of this rank's experts. `box` is this
  // tensor-parallel rank's part of them all.
  Parameter stack(const std::string& name, const Shape& shape, const Box& box, Shape of_one) const {
    const Range elements = own_experts.scaled(element_count(of_one));
    of_one.insert(of_one.begin(), own_experts.size());
    Parameter parameter{name, of_one, {Slice::of_box(name, shape, box).subslice(elements)}};
    parameter.expert_parallel = own_experts.size() < experts;
    return parameter;
  }

  std::string tensor;
  int64_t experts;
  Range own_experts;
  int64_t inputs;
  int64_t outputs;
  Range own_inputs;
  int64_t runs;  // 2 if the outputs are the gate's and then the up projection's, else 1
  Range of_run;  // this rank's outputs within each run
  Replication on_every_rank;
};

ExpertProjection::ExpertProjection(const Blueprint& blueprint, ParameterList& parameters,
                                   const MoeSpec& spec, const std::string& prefix, Side side,
                                   Range own_experts, Range local)
    : layout_(spec.layout) {
  const int64_t hidden_size = blueprint.architecture.hidden_size;
  const auto named = [&](std::string_view name) {
    return formatted("{}{}.{}", prefix, spec.module, name);
  };
  const int64_t projections = spec.gated ? 2 : 1;
  const int64_t runs = spec.interleaved ? 1 : projections;
  const Replication replicated = blueprint.plan.replicated();
  const Part part = side == Side::kInput ? Part{named(spec.input_tensor()),
                                                spec.count,
                                                own_experts,
                                                hidden_size,
                                                projections * spec.intermediate_size,
                                                {0, hidden_size},
                                                runs,
                                                local.scaled(projections / runs),
                                                replicated}
                                         : Part{named(kExpertsOutput),
                                                spec.count,
                                                own_experts,
                                                spec.intermediate_size,
                                                hidden_size,
                                                local,
                                                1,
                                                {0, hidden_size},
                                                replicated};
  add_weight(blueprint, parameters, part);
  if (spec.bias) add_bias(blueprint, parameters, part);
  std::vector<std::string> modules;
  std::ranges::transform(blueprint.architecture.names.expert_modules_in(part.tensor),
                         std::back_inserter(modules), named);
  const LoraOptions* lora = blueprint.tuning.adapter_for_experts(part.tensor, modules);
  if (lora != nullptr) add_adapter(parameters, part, *lora);
}

void ExpertProjection::add_weight(const Blueprint& blueprint, ParameterList& parameters,
                                  const Part& part) {
  const bool outputs_first = layout_ == WeightLayout::kOutIn;
  const auto matrix = [&](int64_t outputs, int64_t inputs) {
    return outputs_first ? Shape{outputs, inputs} : Shape{inputs, outputs};
  };
  const Shape whole = matrix(part.outputs, part.inputs);
  Box box = outputs_first ? part.outputs_in(part.experts, part.inputs)
                          : part.outputs_in(part.experts * part.inputs, 1);
  if (!part.has_all_inputs()) {
    box = outputs_first ? part.inputs_in(part.experts * part.outputs, 1)
                        : part.inputs_in(part.experts, part.outputs);
  }
  Parameter weight = part.stack(part.tensor, {part.experts, whole[0], whole[1]}, box,
                                matrix(part.own_outputs(), part.own_inputs.size()));
  weight.initializer.deviation = blueprint.architecture.initial_deviation;
  weight.replication = part.replication(!part.has_all_inputs() || !part.has_all_outputs());
  weight.trainable = blueprint.tuning.trains(part.tensor);
  weight.quantized = blueprint.tuning.quantizes(part.tensor);
  weight.overwrites_gradient = true;
  if (weight.trainable) trained_size_ = weight.size();
  flops_per_row_ = matmul_flops(weight.size() / weight.shape[0], weight.trainable);
  operations_.push_back({.inputs = part.own_inputs.size(),
                         .outputs = part.own_outputs(),
                         .trains = weight.trainable,
                         .unread = true,
                         .experts = weight.shape[0]});
  weight_ = parameters.add(std::move(weight));
}

void ExpertProjection::add_bias(const Blueprint& blueprint, ParameterList& parameters,
                                const Part& part) {
  Parameter bias = part.stack(part.tensor + "_bias", {part.experts, part.outputs},
                              part.outputs_in(part.experts, 1), {part.own_outputs()});
  bias.replication = part.replication(!part.has_all_outputs());
  bias.trainable = blueprint.tuning.trains(bias.name);
  bias.bias_or_norm = true;
  const ParameterList::Handle handle = parameters.add(std::move(bias));
  if (part.has_all_inputs() || part.on_every_rank.primary) bias_ = handle;
}

// As in PEFT, A is [experts, rank, inputs] and B is [outputs, rank, experts]. Each is stored as a
// matrix.
void ExpertProjection::add_adapter(ParameterList& parameters, const Part& part,
                                   const LoraOptions& lora) {
  adapter_rank_ =
      lora.rank * (lora.doubles_fused_rank && part.tensor.ends_with(kGatedExpertsInput) ? 2 : 1);
  adapter_scale_ = lora.scale_of(part.tensor);
  flops_per_row_ +=
      matmul_flops(adapter_rank_ * (part.own_inputs.size() + part.own_outputs()), true);
  const int64_t own = part.own_experts.size();
  operations_.push_back(
      {.inputs = part.own_inputs.size(), .outputs = adapter_rank_, .trains = true, .experts = own});
  operations_.push_back({.inputs = adapter_rank_,
                         .outputs = part.own_outputs(),
                         .trains = true,
                         .unread = true,
                         .experts = own});
  const int64_t ranks = part.experts * adapter_rank_;
  Parameter lora_a = part.stack(formatted("{}{}", part.tensor, kLoraDown), {ranks, part.inputs},
                                part.inputs_in(ranks, 1), {adapter_rank_, part.own_inputs.size()});
  lora_a.initializer = {.deviation = 1 / std::sqrt(3 * part.inputs), .uniform = true};
  lora_a.replication = part.replication(!part.has_all_inputs());
  lora_a_ = parameters.add(std::move(lora_a));

  Parameter lora_b{formatted("{}{}", part.tensor, kLoraUp),
                   {part.own_outputs(), adapter_rank_, own}};
  const Slice of_experts =
      Slice::of_box(lora_b.name, {part.outputs, ranks},
                    Box::along({part.outputs * adapter_rank_, part.experts}, 1, part.own_experts));
  for (int64_t run = 0; run < part.runs; ++run) {
    lora_b.pieces.push_back(of_experts.subslice(
        part.of_run.shifted(run * part.outputs / part.runs).scaled(adapter_rank_ * own)));
  }
  lora_b.expert_parallel = own < part.experts;
  lora_b.replication = part.replication(!part.has_all_outputs());
  lora_b_ = parameters.add(std::move(lora_b));
}

GroupedAdapter ExpertProjection::adapter(const Tensors& weights, const Groups& groups) const {
  if (!lora_a_) return {};
  at::Tensor lora_a = lora_a_.in(weights);
  at::Tensor lora_b = lora_b_.in(weights).permute({2, 0, 1}) * adapter_scale_;
  if (const int64_t missing = round_up(adapter_rank_, kGroupedAlignment) - adapter_rank_;
      missing > 0 && groups.are_multiplied_at_once()) {
    lora_a = at::constant_pad_nd(lora_a, {0, 0, 0, missing});
    lora_b = at::constant_pad_nd(lora_b, {0, missing});
  }
  return {lora_a, lora_b.contiguous()};
}

at::Tensor ExpertProjection::operator()(const Tensors& weights, const ProjectionInput& x,
                                        const Groups& groups, bool adapts, bool unread) const {
  return project_groups(
      x, {weight_.in(weights), layout_, adapts ? adapter(weights, groups) : GroupedAdapter()},
      groups, unread);
}

}  // namespace zerotrain
