#include "models/sublayers/projections.h"

namespace zerotrain {

bool decide_tensor_parallel(TensorParallelPlan& plan, const std::string& prefix,
                            const std::vector<std::string>& inputs, const std::string& output) {
  std::vector<TensorParallelPlan::Weight> weights;
  weights.reserve(inputs.size() + 1);
  for (const std::string& module : inputs)
    weights.push_back({{prefix + module + ".weight"}, PartitionType::kColumn});
  weights.push_back({{prefix + output + ".weight"}, PartitionType::kRow});
  return plan.partitions(weights);
}

std::vector<Projection> projections_of(const std::string& prefix,
                                       const std::vector<std::string>& modules,
                                       const std::vector<Part>& parts) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.size;
  std::vector<Projection> projections;
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); offset += parts[i++].size) {
    const auto& [size, local, replication] = parts[i];
    projections.push_back(
        modules.size() == 1
            ? Projection{prefix + modules[0], total, local.shifted(offset), replication}
            : Projection{prefix + modules[i], size, local, replication});
  }
  return projections;
}

Linear::Spec from_residual(const Architecture& model, std::vector<Projection> projections,
                           bool bias, bool tensor_parallel) {
  return {std::move(projections),  model.hidden_size, {0, model.hidden_size}, bias,
          model.initial_deviation, tensor_parallel};
}

Linear::Spec to_residual(const Architecture& model, const std::string& module, const Part& inputs,
                         bool bias, bool tensor_parallel) {
  return {{{module, model.hidden_size, {0, model.hidden_size}, inputs.replication}},
          inputs.size,
          inputs.local,
          bias,
          model.initial_output_deviation,
          tensor_parallel};
}

Linear::Spec replicated_linear(const Blueprint& blueprint, const std::string& module,
                               int64_t inputs, int64_t outputs, bool bias) {
  blueprint.plan.partitions({{{module + ".weight"}, PartitionType::kNone}});
  return {{{module, outputs, {0, outputs}, blueprint.plan.replicated()}},
          inputs,
          {0, inputs},
          bias,
          blueprint.architecture.initial_deviation};
}

Parameter rows_of_tensor(const Blueprint& blueprint, const std::string& tensor, const Shape& shape,
                         const std::vector<Range>& ranges, const Replication& replication,
                         Initializer initializer) {
  Parameter parameter{tensor, shape, {}, initializer, replication};
  parameter.trainable = blueprint.tuning.trains(tensor);
  parameter.shape[0] = 0;
  for (const Range local : ranges) {
    parameter.pieces.push_back(Slice::of_box(tensor, shape, Box::along(shape, 0, local)));
    parameter.shape[0] += local.size();
  }
  return parameter;
}

int64_t values_saved_by(const Linear& linear, int64_t input_size, const PlannedBatch& batch) {
  const int64_t of_input = (linear.saves_input() ? input_size : 0) + linear.values_saved_in_fp8();
  return linear.total_adapter_rank() + (batch.recompute_elementwise ? 0 : of_input);
}

}  // namespace zerotrain
