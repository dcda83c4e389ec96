#include "models/linear.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <cmath>

#include "core/error.h"
#include "models/parallel/collectives.h"

namespace zerotrain {
namespace {

// A fused parameter is named after its first slice.
Parameter from_slices(std::vector<Slice> pieces, Shape shape) {
  std::string name = pieces.front().tensor;
  return {std::move(name), std::move(shape), std::move(pieces)};
}

int64_t output_count(const Linear::Spec& spec) {
  int64_t count = 0;
  for (const Projection& projection : spec.projections) count += projection.outputs.size();
  return count;
}

bool suits_fp8(const Linear::Spec& spec) {
  return spec.inputs.size() % kFp8Alignment == 0 && output_count(spec) % kFp8Alignment == 0;
}

// Divides the spec into runs of adjacent projections that have the same key.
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

// The projections' rows of a tensor that has one row, of the shape `row`, for each output of its
// module.
Parameter output_rows(const Linear::Spec& spec, std::string_view suffix, Shape row) {
  row.insert(row.begin(), 0);
  std::vector<Slice> pieces;
  for (const Projection& projection : spec.projections) {
    row[0] = projection.module_outputs;
    pieces.push_back(Slice::of_box(formatted("{}{}", projection.module, suffix), row,
                                   Box::along(row, 0, projection.outputs)));
  }
  row[0] = output_count(spec);
  return from_slices(std::move(pieces), row);
}

Slice input_columns(const Linear::Spec& spec, std::string tensor, int64_t rows) {
  const Shape shape = {rows, spec.module_inputs};
  return Slice::of_box(std::move(tensor), shape, Box::along(shape, 1, spec.inputs));
}

Parameter out_in_weight(const Linear::Spec& spec) {
  if (spec.inputs.size() == spec.module_inputs)
    return output_rows(spec, ".weight", {spec.module_inputs});
  const Projection& only = spec.projections.front();
  return from_slices({input_columns(spec, only.module + ".weight", only.module_outputs)},
                     {only.module_outputs, spec.inputs.size()});
}

// In the [in, out] layout the outputs are columns, so the projections interleave row by row. They
// are always equal parts of one module, which makes them a single box.
Parameter in_out_weight(const Linear::Spec& spec) {
  const Projection& first = spec.projections.front();
  const Shape shape = {spec.module_inputs, first.module_outputs};
  const int64_t parts = std::ssize(spec.projections);
  ZEROTRAIN_ASSERT(first.module == spec.projections.back().module);
  const Box box = output_count(spec) == first.module_outputs
                      ? Box::along(shape, 0, spec.inputs)
                      : Box::along({spec.module_inputs * parts, first.module_outputs / parts}, 1,
                                   first.outputs);
  return from_slices({Slice::of_box(first.module + ".weight", shape, box)},
                     {spec.inputs.size(), output_count(spec)});
}

}  // namespace

Linear::Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec)
    : layout_(blueprint.architecture.weight_layout),
      row_parallel_(spec.inputs.size() < spec.module_inputs) {
  const auto treatment = [&](const Projection& projection) {
    return std::tuple(projection.replication,
                      blueprint.tuning.trains(projection.module + ".weight"),
                      spec.bias && blueprint.tuning.trains(projection.module + ".bias"));
  };
  const std::vector<Spec> runs = runs_of(spec, treatment);
  fp8_ = blueprint.tuning.uses_fp8() && spec.is_tunable && std::ranges::all_of(runs, suits_fp8);
  for (const Spec& run : runs) add_matmul(blueprint, parameters, run);
  if (!spec.takes_adapter) return;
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
  weight.sums_in_matmul = !fp8_;
  weight.multiplies_in_fp8 = fp8_;
  saves_input_ |= weight.trainable && !fp8_;
  if (weight.trainable && fp8_)
    values_saved_in_fp8_ = (spec.inputs.size() + size_of(DType::kFp32)) / size_of(DType::kBf16);
  flops_per_token_ += matmul_flops(weight.size(), weight.trainable);
  operations_.push_back({.inputs = spec.inputs.size(),
                         .outputs = output_count(spec),
                         .trains = weight.trainable,
                         .fp8 = fp8_,
                         .unread = true});
  MatmulWeights& added = matmuls_.emplace_back(MatmulWeights{parameters.add(std::move(weight))});
  if (!spec.bias) return;
  Parameter bias = output_rows(spec, ".bias", {});
  bias.replication = row_parallel_ ? blueprint.plan.replicated() : replication;
  bias.trainable = blueprint.tuning.trains(bias.name);
  bias.bias_or_norm = true;
  added.bias = parameters.add(std::move(bias));
}

// Tensor parallelism partitions one LoRA matrix with the weight: B if that is column-parallel, and
// A if it is row-parallel. The other matrix is replicated, and each rank computes a partial
// gradient of it.
void Linear::add_adapters(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec) {
  Replication on_every_rank = blueprint.plan.replicated();
  on_every_rank.partial_gradient = spec.tensor_parallel;
  const auto module_part = [](const Projection& projection) {
    return std::pair(projection.module, projection.replication);
  };
  std::vector<Slice> a_slices;
  std::vector<Parameter> b_matrices;
  Range columns;
  adapts_all_outputs_ = true;
  for (const Spec& part : runs_of(spec, module_part)) {
    const Projection& first = part.projections.front();
    columns = {columns.end, columns.end + output_count(part)};
    const LoraOptions* lora = blueprint.tuning.adapter_for(first.module);
    adapts_all_outputs_ &= lora != nullptr;
    if (lora == nullptr) continue;
    Parameter lora_b = output_rows(part, kLoraUp, {lora->rank});
    flops_per_token_ += matmul_flops(lora_b.size(), /*trains=*/true);
    lora_b.replication = row_parallel_ ? on_every_rank : first.replication;
    // The parts of a fused module share its one A matrix.
    if (const std::string lora_a = formatted("{}{}", first.module, kLoraDown);
        a_slices.empty() || a_slices.back().tensor != lora_a) {
      a_slices.push_back(input_columns(spec, lora_a, lora->rank));
      total_adapter_rank_ += lora->rank;
      if (lora->dropout > 0)
        adapter_dropouts_.emplace_back(lora->dropout, lora_a, spec.inputs.begin);
    }
    const Range reduced{total_adapter_rank_ - lora->rank, total_adapter_rank_};
    if (!b_matrices.empty() && adapters_.back().columns.end == columns.begin &&
        adapters_.back().reduced_columns.end == reduced.begin &&
        b_matrices.back().replication == lora_b.replication &&
        b_matrices.back().shape[0] * lora->rank ==
            lora_b.shape[0] * adapters_.back().reduced_columns.size()) {
      adapters_.back().columns.end = columns.end;
      adapters_.back().reduced_columns.end = reduced.end;
      b_matrices.back().shape[0] += lora_b.shape[0];
      std::ranges::move(lora_b.pieces, std::back_inserter(b_matrices.back().pieces));
    } else {
      adapters_.push_back({columns, reduced});
      b_matrices.push_back(std::move(lora_b));
    }
    adapter_scale_ = lora->scale();
  }
  if (adapters_.empty()) return;
  for (size_t i = 0; i < b_matrices.size(); ++i) {
    const Shape& shape = b_matrices[i].shape;
    operations_.push_back(
        {.inputs = shape[1], .outputs = shape[0], .trains = true, .unread = true});
    adapters_[i].lora_b = parameters.add(std::move(b_matrices[i]));
  }
  operations_.push_back(
      {.inputs = spec.inputs.size(), .outputs = total_adapter_rank_, .trains = true});
  Parameter lora_a = from_slices(std::move(a_slices), {total_adapter_rank_, spec.inputs.size()});
  // As in PEFT, A starts uniform within 1 / sqrt(inputs) of 0.
  lora_a.initializer = {.deviation = 1 / std::sqrt(3 * spec.module_inputs), .uniform = true};
  lora_a.replication = row_parallel_ ? Replication{} : on_every_rank;
  flops_per_token_ += matmul_flops(lora_a.size(), /*trains=*/true);
  lora_a_ = parameters.add(std::move(lora_a));
  saves_input_ = true;
}

Reduced Linear::reduce(const Tensors& weights, const ProjectionInput& x,
                       const ForwardContext& context) const {
  if (adapters_.empty() || context.batch.without_adapters) return {.input = x};
  std::vector<Dropout> dropouts;
  for (const DropoutSite& site : adapter_dropouts_) {
    if (Dropout dropout = site.in(context)) dropouts.push_back(std::move(dropout));
  }
  return project_down(context.kernels, x, lora_a_.in(weights), dropouts);
}

at::Tensor Linear::adapted(const Onto& onto, const at::Tensor& reduced,
                           const Tensors& weights) const {
  if (!reduced.defined()) return onto.sum;
  std::vector<LowRankTerm> terms;
  terms.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_)
    terms.push_back({adapter.columns, adapter.reduced_columns, adapter.lora_b.in(weights)});
  return add_low_rank(onto, reduced, terms, adapter_scale_);
}

at::Tensor Linear::operator()(const Tensors& weights, const ProjectionInput& x,
                              const ForwardContext& context, const Onto& onto,
                              const Fp8Gradient& gradient) const {
  auto [reduced, input] = reduce(weights, x, context);
  const bool in_fp8 = runs_in_fp8(x, context);
  if (in_fp8 && !input.fp8.defined()) input.fp8 = to_fp8(context.kernels, input.values);
  // An adapter's matmul is bound by memory, so it is cheaper if it only writes. The large matmul
  // hides the read.
  const bool adapts_first = adapts_all_outputs_ && !in_fp8 && !onto.sum.defined() &&
                            matmuls_.size() == 1 && (row_parallel_ || !matmuls_[0].bias);
  const Onto start = adapts_first ? Onto{adapted(onto, reduced, weights), onto.unread} : onto;
  Tensors parts;
  for (const MatmulWeights& matmul : matmuls_) {
    const at::Tensor weight = matmul.weight.in(weights);
    const at::Tensor bias = row_parallel_ ? at::Tensor() : matmul.bias.in(weights);
    parts.push_back(in_fp8 ? project_in_fp8(context.kernels, input,
                                            {weight, bias, layout_, onto.unread, gradient})
                           : project(input, weight, bias, layout_, start));
  }
  at::Tensor y = parts.size() == 1 ? parts[0] : at::cat(parts, 1);
  if (!adapts_first) y = adapted({y, onto.unread}, reduced, weights);
  if (!row_parallel_) return y;
  if (!onto.unread) y = leave_parallel_region(y, context.mesh.tensor());
  return matmuls_[0].bias ? y + matmuls_[0].bias.in(weights) : y;
}

// The block keeps each weight and its transpose in FP8. One projection at a time has its input and
// its output's gradient in both forms too, and a weight's gradient that waits to be added.
int64_t fp8_scratch_bytes(std::span<const Parameter> parameters, int64_t tokens) {
  int64_t of_weights = 0;
  int64_t of_one = 0;
  for (const Parameter& weight : parameters) {
    if (!weight.multiplies_in_fp8) continue;
    of_weights += 2 * weight.size();
    const int64_t operands = tokens * (weight.shape[0] + weight.shape[1]);
    of_one = std::max(of_one, weight.trainable ? 2 * (operands + weight.size()) : operands);
  }
  return of_weights + of_one;
}

}  // namespace zerotrain
