#include "models/families/families.h"

namespace zerotrain {

void name_experts_as_mixtral(ModuleNames& names) {
  names.saved_as = {".mlp.", ".block_sparse_moe."};
  names.stored_as = {names.saved_as};
  names.expert_modules = {"w1", "w3", "w2"};
  names.saves_each_expert = true;
}

Architecture mixtral(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"sliding_window", nullptr},
                                                  {"rope_theta", 1e6},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"num_experts", 8},
                                                  {"num_experts_per_tok", 2}});
  config.require("router_jitter_noise", 0);
  Architecture model = mistral(config);
  name_experts_as_mixtral(model.names);
  const MoeSpec experts = read_experts(config, model, "intermediate_size");
  for (LayerSpec& layer : model.layers) feed_forward_of(layer).kind = experts;
  return model;
}

}  // namespace zerotrain
