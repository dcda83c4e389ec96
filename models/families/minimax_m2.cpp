#include "models/families/families.h"

namespace zerotrain {

Architecture minimax_m2(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"head_dim", 128},
                                                  {"num_key_value_heads", 8},
                                                  {"max_position_embeddings", 196608},
                                                  {"rope_theta", 5e6},
                                                  {"num_experts", 256},
                                                  {"num_experts_per_tok", 8}});
  for (const char* key : {"router_jitter_noise", "shared_intermediate_size"})
    config.require(key, 0);
  for (const char* key : {"use_qk_norm", "use_routing_bias"}) config.require(key, true);
  config.require("qk_norm_type", "per_layer");
  config.require("scoring_func", "sigmoid");
  Architecture model = llama_like(config);
  normalize_across_heads(model);

  // The published configs have only `rotary_dim`, which the model's own code reads.
  const double fraction =
      config.number("rotary_dim", config.number("head_dim")) / config.number("head_dim");
  const RopeSettings rope =
      with_rotated_fraction(rope_settings(config), "partial_rotary_factor", fraction);
  add_rope(model, rope);
  if (config.has("rotary_dim"))
    model.implied_settings["partial_rotary_factor"] = rope.rotated_fraction.value();

  name_experts_as_mixtral(model.names);
  MoeSpec experts = read_experts(config, model, "intermediate_size");
  experts.sigmoid.emplace();
  experts.choice_bias = "mlp.e_score_correction_bias";
  for (LayerSpec& layer : model.layers) feed_forward_of(layer).kind = experts;
  return model;
}

}  // namespace zerotrain
