#pragma once

#include "kernels/recurrent/heads.h"
#include "models/spec/sublayer_traits.h"

namespace zerotrain {

// Gated DeltaNet or Mamba-2, as `heads.rule` says.
struct LinearAttentionSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    return {.parameters =
                2.0 * static_cast<double>(heads.qkv_channels()) * static_cast<double>(hidden_size),
            .kernels = {.convolution = true,
                        .delta_rule = heads.rule == RecurrentRule::kDelta,
                        .mamba = heads.rule == RecurrentRule::kMamba},
            .is_recurrent = true,
            .fused_module = module};
  }

  std::string module;
  RecurrentHeads heads;
  int64_t kernel_size = 0;  // of the short convolution
  Activation activation = Activation::kSilu;
  bool convolution_bias = false;
  bool bias = false;      // of the projections
  double least_step = 0;  // Mamba-2's time steps are clamped to this
};

}  // namespace zerotrain
