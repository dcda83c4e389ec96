#include "models/families/families.h"

namespace zerotrain {

Architecture qwen3_moe(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"head_dim", nullptr},
                                                  {"num_key_value_heads", 4},
                                                  {"num_experts", 128},
                                                  {"num_experts_per_tok", 8},
                                                  {"moe_intermediate_size", 768}});
  // A sliding window, if there is one, applies to every layer.
  Architecture model = qwen3(config.with({{"max_window_layers", 0}, {"layer_types", nullptr}}));
  model.names.saves_each_expert = true;
  MoeSpec experts = read_experts(config, model, "moe_intermediate_size");
  experts.renormalizes = config.flag("norm_topk_prob", false);
  const Json& dense = config.value("mlp_only_layers");
  if (!std::ranges::all_of(dense, &Json::is_number_integer))
    config.reject("mlp_only_layers", "it must list the numbers of layers");
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    if ((layer + 1) % config.size("decoder_sparse_step", 1) == 0 &&
        std::count(dense.begin(), dense.end(), layer) == 0)
      feed_forward_of(model.layers[layer]).kind = experts;
  }
  return model;
}

}  // namespace zerotrain
