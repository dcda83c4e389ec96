#include "models/metric_accumulators.h"

#include <numeric>

namespace zerotrain {

Range load_accumulators(int64_t experts, int64_t layer) {
  return Range{layer, layer + 1}.scaled(experts).shifted(kBalancingAccumulator.end);
}

int64_t accumulator_count(const Architecture& model) {
  return load_accumulators(model.expert_tensors().value_or(ExpertTensors()).count, model.depth())
      .begin;
}

void accumulate(const EngineContext& context, Range places, const at::Tensor& values) {
  if (context.accumulators.defined() && !context.is_recomputing)
    context.accumulators.narrow(0, places.begin, places.size()).add_(values.detach());
}

Metrics read_moe_metrics(const Architecture& model, std::span<const double> accumulators,
                         int64_t targets) {
  if (!model.expert_tensors()) return {};
  double busiest = 0;
  double idle = 0;
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for (const SublayerSpec& sublayer : model.layers[layer].sublayers) {
      const std::optional<ExpertTensors> experts = sublayer.traits(model.hidden_size).experts;
      if (!experts) continue;
      const std::span loads =
          accumulators.subspan(load_accumulators(experts->count, layer).begin, experts->count);
      const double mean =
          std::reduce(loads.begin(), loads.end()) / static_cast<double>(loads.size());
      if (mean > 0) busiest = std::max(busiest, std::ranges::max(loads) / mean);
      idle += static_cast<double>(std::ranges::count(loads, 0));
    }
  }
  Metrics metrics = {{"max_expert_load", busiest}, {"idle_experts", idle}};
  if (model.balancing_weight > 0)
    metrics["router_aux_loss"] = accumulators[kBalancingAccumulator.begin] /
                                 static_cast<double>(std::max<int64_t>(targets, 1));
  return metrics;
}

}  // namespace zerotrain
