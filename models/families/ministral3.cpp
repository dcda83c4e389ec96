#include "models/families/families.h"

namespace zerotrain {

Architecture ministral3(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults(Json::parse(R"({
    "head_dim": 128, "sliding_window": null, "rms_norm_eps": 1e-5, "pad_token_id": 11,
    "max_position_embeddings": 262144, "rope_parameters": {
      "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
      "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})"));
  Architecture model = mistral(config);
  const ModelConfig rope = rope_settings(config).scaling;
  for (AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.query_growth = {rope.number("llama_4_scaling_beta"),
                              rope.size("original_max_position_embeddings")};
  }
  return model;
}

}  // namespace zerotrain
