// Helpers for families to fill in their layers. Only a family knows which kinds of sublayer it is
// made of.
#pragma once

#include "models/spec/architecture.h"

namespace zerotrain {

// The sublayers of one kind, in their order.
template <class Spec, class Model>
auto all(Model& model) {
  using Found = std::conditional_t<std::is_const_v<Model>, const Spec, Spec>;
  std::vector<std::reference_wrapper<Found>> found;
  for (auto& layer : model.layers) {
    for (auto& sublayer : layer.sublayers) {
      if (Found* spec = std::get_if<Spec>(&sublayer.kind)) found.push_back(*spec);
    }
  }
  return found;
}

// The usual layer is a mixer, such as attention, followed by a feed-forward, such as an MLP.
inline LayerSpec usual_layer(std::string mixer_norm, SublayerKind mixer,
                             std::string feed_forward_norm, SublayerKind feed_forward) {
  LayerSpec layer;
  layer.sublayers.push_back({std::move(mixer_norm), std::move(mixer)});
  layer.sublayers.push_back({std::move(feed_forward_norm), std::move(feed_forward)});
  return layer;
}
inline SublayerSpec& mixer_of(LayerSpec& layer) { return layer.sublayers.at(0); }
inline SublayerSpec& feed_forward_of(LayerSpec& layer) { return layer.sublayers.at(1); }

}  // namespace zerotrain
