#include "models/families/families.h"

namespace zerotrain {

Architecture gptj(const ModelConfig& config) {
  Architecture model = gpt2_like(config.with_defaults({{"n_positions", 2048},
                                                       {"tie_word_embeddings", false},
                                                       {"attn_pdrop", 0},
                                                       {"embd_pdrop", 0},
                                                       {"resid_pdrop", 0}}));
  model.head_bias = true;
  for (LayerSpec& layer : model.layers) feed_forward_of(layer).parallel = true;
  for (MlpSpec& mlp : all<MlpSpec>(model)) {
    mlp.input_modules = {"mlp.fc_in"};
    mlp.output_module = "mlp.fc_out";
  }
  const int64_t rotated = config.size("rotary_dim", 64);
  for (AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.input_modules = {"attn.q_proj", "attn.k_proj", "attn.v_proj"};
    attention.output_module = "attn.out_proj";
    attention.rotates_neighbours = true;
    if (rotated % 2 != 0 || rotated > attention.head_size)
      config.reject("rotary_dim", formatted("it must be even, and at most the head size {}",
                                            attention.head_size));
  }
  model.rope = {plain_rope(1e4, rotated)};
  return model;
}

}  // namespace zerotrain
