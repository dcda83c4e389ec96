#include "models/families/families.h"

namespace zerotrain {

Architecture gptj(const ModelConfig& config) {
  Architecture model = gpt2_like(config.with_defaults({{"n_positions", 2048},
                                                       {"tie_word_embeddings", false},
                                                       {"attn_pdrop", 0},
                                                       {"embd_pdrop", 0},
                                                       {"resid_pdrop", 0}}));
  model.names.query_key_value = {"attn.q_proj", "attn.k_proj", "attn.v_proj"};
  model.names.attention_output = "attn.out_proj";
  model.names.mlp_input = {"mlp.fc_in"};
  model.names.mlp_output = "mlp.fc_out";
  model.parallel_residual = model.head_bias = model.rotates_neighbours = true;

  const int64_t rotated = config.size("rotary_dim", 64);
  if (rotated % 2 != 0 || rotated > model.head_size)
    config.reject("rotary_dim",
                  formatted("it must be even, and at most the head size {}", model.head_size));
  model.rotary = {plain_rotary(1e4, rotated)};
  return model;
}

}  // namespace zerotrain
