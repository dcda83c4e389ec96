#include "models/families/families.h"

namespace zerotrain {

Architecture qwen3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"head_dim", 128}});
  Architecture model = qwen2(config);
  normalize_heads(model);
  read_attention_bias(config, model);
  return model;
}

}  // namespace zerotrain
