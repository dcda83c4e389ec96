#include "models/families/families.h"

namespace zerotrain {

Architecture qwen2(const ModelConfig& config) {
  config.require("use_sliding_window", false);
  Architecture model = llama_like(config);
  model.max_positions = config.size("max_position_embeddings", 32768);
  model.query_key_value_bias = true;
  return model;
}

}  // namespace zerotrain
