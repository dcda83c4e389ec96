#pragma once

#include "kernels/delta/heads.h"
#include "models/spec/sublayer_traits.h"

namespace zerotrain {

// Gated DeltaNet, the linear attention of Qwen3.5.
struct DeltaNetSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    return {.parameters =
                2.0 * static_cast<double>(heads.qkv_channels()) * static_cast<double>(hidden_size),
            .uses_delta_rule = true,
            .is_recurrent = true,
            .fused_module = module};
  }

  std::string module;
  DeltaHeads heads;
  int64_t kernel_size = 0;  // of the short convolution
  Activation activation = Activation::kSilu;
};

}  // namespace zerotrain
