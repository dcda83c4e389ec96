#include "models/sublayers/projections.h"

namespace zerotrain {

bool is_split(TensorParallelPlan& plan, const std::string& prefix,
              const std::vector<std::string>& inputs, const std::string& output) {
  std::vector<TensorParallelPlan::Weight> weights;
  weights.reserve(inputs.size() + 1);
  for (const std::string& module : inputs)
    weights.push_back({{prefix + module + ".weight"}, Split::kColumn});
  weights.push_back({{prefix + output + ".weight"}, Split::kRow});
  return plan.splits(weights);
}

std::vector<Projection> projections_of(const std::string& prefix,
                                       const std::vector<std::string>& modules,
                                       const std::vector<Part>& parts) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.width;
  std::vector<Projection> projections;
  int64_t offset = 0;
  for (size_t i = 0; i < parts.size(); offset += parts[i++].width) {
    const auto& [width, share, replication] = parts[i];
    projections.push_back(
        modules.size() == 1
            ? Projection{prefix + modules[0], total, share.shifted(offset), replication}
            : Projection{prefix + modules[i], width, share, replication});
  }
  return projections;
}

Linear::Spec from_residual(const Architecture& model, std::vector<Projection> projections,
                           bool bias, bool split) {
  return {std::move(projections),  model.hidden_size,
          {0, model.hidden_size},  bias,
          model.initial_deviation, split};
}

Linear::Spec to_residual(const Architecture& model, const std::string& module, const Part& inputs,
                         bool bias, bool split) {
  return {{{module, model.hidden_size, {0, model.hidden_size}, inputs.replication}},
          inputs.width,
          inputs.share,
          bias,
          model.initial_output_deviation,
          split};
}

Linear::Spec unsplit(const Blueprint& blueprint, const std::string& module, int64_t inputs,
                     int64_t outputs, bool bias) {
  blueprint.plan.splits({{{module + ".weight"}, Split::kNone}});
  return {{{module, outputs, {0, outputs}, blueprint.plan.replicated()}},
          inputs,
          {0, inputs},
          bias,
          blueprint.architecture.initial_deviation};
}

Parameter rows_of_tensor(const Blueprint& blueprint, const std::string& tensor, const Shape& shape,
                         const std::vector<Range>& shares, const Replication& replication,
                         Initializer initializer) {
  Parameter parameter{tensor, shape, {}, initializer, replication};
  parameter.trainable = blueprint.tuning.trains(tensor);
  parameter.shape[0] = 0;
  for (const Range share : shares) {
    parameter.pieces.push_back(Slice::of_box(tensor, shape, Box::along(shape, 0, share)));
    parameter.shape[0] += share.size();
  }
  return parameter;
}

int64_t kept_by(const Linear& linear, int64_t input_width, const PlannedBatch& batch) {
  return linear.adapter_features() +
         (linear.keeps_input() && !batch.recompute_elementwise ? input_width : 0);
}

}  // namespace zerotrain
