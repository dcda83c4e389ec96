#include "models/families/families.h"

namespace zerotrain {

Architecture granite(const ModelConfig& config) {
  Architecture model = llama(config);
  model.embedding_scale = config.positive("embedding_multiplier", 1);
  model.logit_divisor = config.positive("logits_scaling", 1);
  for (AttentionSpec& attention : all<AttentionSpec>(model))
    attention.scores.scale = static_cast<float>(config.positive("attention_multiplier", 1));
  for (LayerSpec& layer : model.layers) {
    for (SublayerSpec& sublayer : layer.sublayers)
      sublayer.output_factor = config.positive("residual_multiplier", 1);
  }
  return model;
}

}  // namespace zerotrain
