#include "models/linear.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <cmath>

#include "core/error.h"
#include "models/parallel/collectives.h"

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

// The spec cut into runs of neighbouring projections that have the same key.
template <class Key>
std::vector<Linear::Spec> runs_of(const Linear::Spec& spec, const Key& key) {
  std::vector<Linear::Spec> runs;
  for (const Projection& projection : spec.projections) {
    if (runs.empty() || key(runs.back().projections.back()) != key(projection))
      runs.emplace_back(spec).projections.clear();
    runs.back().projections.push_back(projection);
  }
  return runs;
}

// The projections' rows of a tensor that has `row` for each of its module's outputs.
Parameter output_rows(const Linear::Spec& spec, std::string_view suffix, Shape row) {
  row.insert(row.begin(), 0);
  std::vector<Slice> pieces;
  for (const Projection& projection : spec.projections) {
    row[0] = projection.module_outputs;
    pieces.push_back(Slice::of_box(formatted("{}{}", projection.module, suffix), row,
                                   Box::along(row, 0, projection.outputs)));
  }
  row[0] = output_count(spec);
  return from_pieces(std::move(pieces), row);
}

Slice input_columns(const Linear::Spec& spec, std::string tensor, int64_t rows) {
  const Shape shape = {rows, spec.module_inputs};
  return Slice::of_box(std::move(tensor), shape, Box::along(shape, 1, spec.inputs));
}

Parameter out_in_weight(const Linear::Spec& spec) {
  if (spec.inputs.size() == spec.module_inputs)
    return output_rows(spec, ".weight", {spec.module_inputs});
  const Projection& only = spec.projections.front();
  return from_pieces({input_columns(spec, only.module + ".weight", only.module_outputs)},
                     {only.module_outputs, spec.inputs.size()});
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

}  // namespace

Linear::Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec)
    : layout_(blueprint.architecture.weight_layout),
      row_split_(spec.inputs.size() < spec.module_inputs) {
  const auto treatment = [&](const Projection& projection) {
    return std::tuple(projection.replication,
                      blueprint.tuning.trains(projection.module + ".weight"),
                      spec.bias && blueprint.tuning.trains(projection.module + ".bias"));
  };
  for (const Spec& run : runs_of(spec, treatment)) add_matmul(blueprint, parameters, run);
  if (spec.is_tunable || blueprint.tuning.names_in_full(spec.projections.front().module))
    add_adapters(blueprint, parameters, spec);
}

void Linear::add_matmul(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec) {
  const Replication& replication = spec.projections.front().replication;
  Parameter weight = layout_ == WeightLayout::kOutIn ? out_in_weight(spec) : in_out_weight(spec);
  weight.initializer.deviation = spec.deviation;
  weight.replication = replication;
  weight.trainable = blueprint.tuning.trains(weight.name);
  weight.quantized = spec.is_tunable && blueprint.tuning.quantizes(weight.name);
  weight.overwrites_gradient = true;
  keeps_input_ |= weight.trainable;
  flops_per_token_ += matmul_flops(weight.size(), weight.trainable);
  Product& product = products_.emplace_back(Product{parameters.add(std::move(weight))});
  if (!spec.bias) return;
  Parameter bias = output_rows(spec, ".bias", {});
  bias.replication = row_split_ ? blueprint.plan.replicated() : replication;
  bias.trainable = blueprint.tuning.trains(bias.name);
  bias.bias_or_norm = true;
  product.bias = parameters.add(std::move(bias));
}

// The matrix on the split side is split with the weight. Every rank holds the other, and computes a
// term of its gradient.
void Linear::add_adapters(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec) {
  Replication on_every_rank = blueprint.plan.replicated();
  on_every_rank.partial_gradient = spec.split;
  const auto module_part = [](const Projection& projection) {
    return std::pair(projection.module, projection.replication);
  };
  std::vector<Slice> downs;
  std::vector<Parameter> ups;
  Range columns;
  for (const Spec& part : runs_of(spec, module_part)) {
    const Projection& first = part.projections.front();
    columns = {columns.end, columns.end + output_count(part)};
    const LoraOptions* lora = blueprint.tuning.adapter_for(first.module);
    if (lora == nullptr) continue;
    Parameter up = output_rows(part, kLoraUp, {lora->rank});
    flops_per_token_ += matmul_flops(up.size(), /*trains=*/true);
    up.replication = row_split_ ? on_every_rank : first.replication;
    // The parts of a fused module share its one matrix down.
    if (const std::string down = formatted("{}{}", first.module, kLoraDown);
        downs.empty() || downs.back().tensor != down) {
      downs.push_back(input_columns(spec, down, lora->rank));
      adapter_features_ += lora->rank;
      if (lora->dropout > 0) adapter_dropouts_.emplace_back(lora->dropout, down, spec.inputs.begin);
    }
    const Range reduced{adapter_features_ - lora->rank, adapter_features_};
    if (!ups.empty() && adapters_.back().columns.end == columns.begin &&
        adapters_.back().reduced_columns.end == reduced.begin &&
        ups.back().replication == up.replication &&
        ups.back().shape[0] * lora->rank == up.shape[0] * adapters_.back().reduced_columns.size()) {
      adapters_.back().columns.end = columns.end;
      adapters_.back().reduced_columns.end = reduced.end;
      ups.back().shape[0] += up.shape[0];
      std::ranges::move(up.pieces, std::back_inserter(ups.back().pieces));
    } else {
      adapters_.push_back({columns, reduced});
      ups.push_back(std::move(up));
    }
    adapter_scale_ = lora->scale();
  }
  if (adapters_.empty()) return;
  for (size_t i = 0; i < ups.size(); ++i) adapters_[i].up = parameters.add(std::move(ups[i]));
  Parameter down = from_pieces(std::move(downs), {adapter_features_, spec.inputs.size()});
  // As in PEFT: uniform within one over the root of the inputs.
  down.initializer = {.deviation = 1 / std::sqrt(3 * spec.module_inputs), .uniform = true};
  down.replication = row_split_ ? Replication{} : on_every_rank;
  flops_per_token_ += matmul_flops(down.size(), /*trains=*/true);
  down_ = parameters.add(std::move(down));
  keeps_input_ = true;
}

Reduced Linear::reduce(const Tensors& weights, const Features& x,
                       const ForwardContext& context) const {
  if (adapters_.empty()) return {.input = x};
  std::vector<Dropout> dropouts;
  for (const DropoutSite& site : adapter_dropouts_) {
    if (Dropout dropout = site.in(context)) dropouts.push_back(std::move(dropout));
  }
  return project_down(context.kernels, x, down_.in(weights), dropouts);
}

at::Tensor Linear::adapted(const at::Tensor& y, const at::Tensor& reduced,
                           const Tensors& weights) const {
  if (adapters_.empty()) return y;
  std::vector<LowRankTerm> terms;
  terms.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_)
    terms.push_back({adapter.columns, adapter.reduced_columns, adapter.up.in(weights)});
  return add_low_rank(y, reduced, terms, adapter_scale_);
}

at::Tensor Linear::operator()(const Tensors& weights, const Features& x,
                              const ForwardContext& context, const Onto& onto) const {
  const auto [reduced, input] = reduce(weights, x, context);
  Tensors parts;
  for (const auto& [weight, bias] : products_) {
    parts.push_back(project(input, weight.in(weights), row_split_ ? at::Tensor() : bias.in(weights),
                            layout_, onto));
  }
  at::Tensor y = adapted(parts.size() == 1 ? parts[0] : at::cat(parts, 1), reduced, weights);
  if (!row_split_) return y;
  y = leave_tensor_parallel_region(y, context.tensor_group);
  return products_[0].bias ? y + products_[0].bias.in(weights) : y;
}

}  // namespace zerotrain
