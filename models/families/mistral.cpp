#include "models/families/families.h"

namespace zerotrain {

Architecture mistral(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(
      {{"max_position_embeddings", 131072}, {"num_key_value_heads", 8}, {"sliding_window", 4096}});
  Architecture model = llama_like(config);
  add_rope(model, rope_settings(config));
  read_sliding_layers(config, model,
                      [&](int64_t /*layer*/) { return config.has("sliding_window"); });
  return model;
}

}  // namespace zerotrain
