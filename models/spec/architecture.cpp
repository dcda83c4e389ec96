#include "models/spec/architecture.h"

#include <algorithm>
#include <span>

namespace zerotrain {

std::vector<SublayerTraits> Architecture::traits(int64_t layer_count) const {
  std::vector<SublayerTraits> all;
  for (const LayerSpec& layer : std::span(layers).first(layer_count)) {
    for (const SublayerSpec& sublayer : layer.sublayers)
      all.push_back(sublayer.traits(hidden_size));
  }
  return all;
}

std::optional<ExpertTensors> Architecture::expert_tensors() const {
  for (const LayerSpec& layer : layers) {
    for (const SublayerSpec& sublayer : layer.sublayers) {
      if (const auto experts = sublayer.traits(hidden_size).experts) return experts;
    }
  }
  return std::nullopt;
}

// LongRoPE rotates a prefix according to the length of the whole sequence.
bool Architecture::can_share_prefixes() const {
  return std::ranges::none_of(traits(), &SublayerTraits::is_recurrent) &&
         std::ranges::none_of(rope,
                              [](const Rope& kind) { return kind.short_context.has_value(); });
}

void Architecture::grow_vocabulary(int64_t size) {
  vocabulary = std::max(vocabulary, size);
  const auto grow = [=](auto& spec) {
    if constexpr (requires { spec.grow_vocabulary(size); }) spec.grow_vocabulary(size);
  };
  for (LayerSpec& layer : layers) {
    for (SublayerSpec& sublayer : layer.sublayers) std::visit(grow, sublayer.kind);
  }
}

std::map<std::string, int64_t> Architecture::buffer_sizes() const {
  std::map<std::string, int64_t> sizes;
  for (int64_t layer = 0; layer < depth(); ++layer) {
    for (const SublayerSpec& sublayer : layers[layer].sublayers) {
      const std::optional<ExpertTensors> experts = sublayer.traits(hidden_size).experts;
      if (experts && !experts->choice_bias.empty())
        sizes[names.of_layer(layer).append(experts->choice_bias)] = experts->count;
    }
  }
  return sizes;
}

}  // namespace zerotrain
