#include "models/families/families.h"

namespace zerotrain {

Architecture smollm3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"num_key_value_heads", 4},
                                                  {"rope_theta", 2e6},
                                                  {"max_position_embeddings", 32768},
                                                  {"tie_word_embeddings", true},
                                                  {"pad_token_id", 128004}});
  Architecture model = llama(config);
  const Json& listed = config.value("no_rope_layers");  // despite its name, 1 means RoPE
  if (!listed.is_null() && (!listed.is_array() || std::ssize(listed) < model.depth() ||
                            !std::ranges::all_of(listed, &Json::is_number_integer)))
    config.reject("no_rope_layers",
                  formatted("it must have 0 or 1 for each of the {} layers", model.depth()));
  const auto has_rope = [&](int64_t layer) {
    return listed.is_null() ? (layer + 1) % config.size("no_rope_layer_interval", 4) != 0
                            : listed[layer] != 0;
  };
  for (int64_t layer = 0; AttentionSpec& attention : all<AttentionSpec>(model)) {
    if (!has_rope(layer++)) attention.rope.reset();
  }
  const bool has_window = config.flag("use_sliding_window", false) && config.has("sliding_window");
  read_sliding_layers(config, model, [&](int64_t layer) { return has_window && !has_rope(layer); });
  return model;
}

}  // namespace zerotrain
