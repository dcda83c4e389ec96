#include "core/slice.h"
#include "models/families/families.h"

namespace zerotrain {
namespace {

int64_t lfm2_intermediate_size(const ModelConfig& config) {
  const int64_t given =
      config.size(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size", 12288);
  if (!config.flag("block_auto_adjust_ff_dim", true)) return given;
  const int64_t two_thirds = 2 * given / 3;
  if (!config.has("block_ffn_dim_multiplier")) return two_thirds;
  const double multiplier = std::min(config.positive("block_ffn_dim_multiplier"), 1e6);
  return round_up(static_cast<int64_t>(multiplier * static_cast<double>(two_thirds)),
                  config.size("block_multiple_of", 256));
}

}  // namespace

Architecture lfm2(const ModelConfig& given) {
  const ModelConfig config = given.with_defaults({{"num_key_value_heads", 8},
                                                  {"max_position_embeddings", 128000},
                                                  {"rope_theta", 1e6},
                                                  {"pad_token_id", 0},
                                                  {"block_ffn_dim_multiplier", 1}});
  Architecture model = llama_like(
      config.with({{"intermediate_size", lfm2_intermediate_size(config)},
                   {"rms_norm_eps", config.number("norm_eps", 1e-5)},
                   {"tie_word_embeddings",
                    config.flag("tie_embedding", config.flag("tie_word_embeddings", true))}}));
  model.names.final_norm = "model.embedding_norm";
  add_rope(model, rope_settings(config));
  for (AttentionSpec& attention : all<AttentionSpec>(model)) {
    attention.output_module = "self_attn.out_proj";
    attention.query_norm = "self_attn.q_layernorm";
    attention.key_norm = "self_attn.k_layernorm";
  }
  for (MlpSpec& mlp : all<MlpSpec>(model)) {
    mlp.input_modules = {"feed_forward.w1", "feed_forward.w3"};
    mlp.output_module = "feed_forward.w2";
  }
  const Json& attending = config.value("full_attn_idxs");
  const std::vector<bool> convolves =
      layers_of_type(config, model.depth(), "conv", [&](int64_t layer) {
        return !attending.is_null() && std::count(attending.begin(), attending.end(), layer) == 0;
      });
  const GatedConvolutionSpec convolution{"conv",
                                         config.size_up_to(kLargestKernelSize, "conv_L_cache", 3),
                                         config.flag("conv_bias", false)};
  for (size_t index = 0; LayerSpec& layer : model.layers) {
    mixer_of(layer).input_norm = "operator_norm";
    feed_forward_of(layer).input_norm = "ffn_norm";
    if (convolves[index++]) mixer_of(layer).kind = convolution;
  }
  return model;
}

}  // namespace zerotrain
