#pragma once

#include <variant>

#include "models/spec/attention_spec.h"
#include "models/spec/gated_convolution_spec.h"
#include "models/spec/layer_embedding_spec.h"
#include "models/spec/linear_attention_spec.h"
#include "models/spec/moe_spec.h"

namespace zerotrain {

using SublayerKind = std::variant<AttentionSpec, LinearAttentionSpec, GatedConvolutionSpec, MlpSpec,
                                  MoeSpec, SharedExpertSpec, LayerEmbeddingSpec>;

// One residual branch: hidden += output_norm(sublayer(input_norm(hidden))). The norms are modules
// inside the layer, and an empty name means that there is none.
struct SublayerSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    return std::visit([=](const auto& spec) { return spec.traits(hidden_size); }, kind);
  }

  std::string input_norm;
  SublayerKind kind;
  std::string output_norm;
  // A parallel sublayer reads the same hidden states as the sublayer before it, as in GPT-J. If it
  // has no input norm, it shares that sublayer's norm.
  bool parallel = false;
  double output_factor = 1;  // multiplies what it adds
};

// A decoder layer is a list of sublayers of any kinds.
struct LayerSpec {
  std::vector<SublayerSpec> sublayers;
  std::string output_scale;  // a tensor that multiplies the layer's output, and does not train
};

}  // namespace zerotrain
