#include "models/families/families.h"

namespace zerotrain {

Architecture qwen3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"head_dim", 128}});
  Architecture model = qwen2(config);
  model.names.query_norm = "self_attn.q_norm";
  model.names.key_norm = "self_attn.k_norm";
  model.query_key_value_bias = model.attention_output_bias = config.flag("attention_bias", false);
  return model;
}

}  // namespace zerotrain
