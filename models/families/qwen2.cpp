#include "models/families/families.h"

namespace zerotrain {

Architecture qwen2(const ModelConfig& given) {
  const ModelConfig config =
      given.with_defaults({{"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  Architecture model = llama_like(config);
  add_rope(model, rope_settings(config));
  for (AttentionSpec& attention : all<AttentionSpec>(model)) attention.input_bias = true;
  if (config.flag("use_sliding_window", false) && config.has("sliding_window")) {
    const double first = config.number("max_window_layers", 28);
    read_sliding_layers(config, model,
                        [=](int64_t layer) { return static_cast<double>(layer) >= first; });
  }
  return model;
}

}  // namespace zerotrain
