#include "models/tallies.h"

#include <numeric>

namespace zerotrain {

Range load_tallies(const ExpertsSpec& experts, int64_t layer) {
  return Range{layer, layer + 1}.scaled(experts.count).shifted(kBalancingTally.end);
}

int64_t tally_count(const Architecture& model) {
  return model.experts() == nullptr ? kBalancingTally.end
                                    : load_tallies(*model.experts(), model.depth()).begin;
}

void add_to_tallies(const BlockContext& context, Range places, const at::Tensor& values) {
  if (context.tallies.defined() && !context.running_again)
    context.tallies.narrow(0, places.begin, places.size()).add_(values.detach());
}

std::map<std::string, double> read_experts_tallies(const Architecture& model,
                                                   std::span<const double> tallies,
                                                   int64_t targets) {
  if (model.experts() == nullptr) return {};
  double busiest = 0;
  double idle = 0;
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    const ExpertsSpec* experts = model.layers[layer].experts();
    if (experts == nullptr) continue;
    const std::span loads = tallies.subspan(load_tallies(*experts, layer).begin, experts->count);
    const double mean = std::reduce(loads.begin(), loads.end()) / static_cast<double>(loads.size());
    if (mean > 0) busiest = std::max(busiest, std::ranges::max(loads) / mean);
    idle += static_cast<double>(std::ranges::count(loads, 0));
  }
  std::map<std::string, double> figures = {{"max_expert_load", busiest}, {"idle_experts", idle}};
  if (model.balancing_weight > 0)
    figures["router_aux_loss"] =
        tallies[kBalancingTally.begin] / static_cast<double>(std::max<int64_t>(targets, 1));
  return figures;
}

}  // namespace zerotrain
