#pragma once

#include "models/spec/sublayer_traits.h"

namespace zerotrain {

// The mixer of LFM2: a short convolution between two gates.
struct GatedConvolutionSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    return {.parameters = 4.0 * static_cast<double>(hidden_size) * static_cast<double>(hidden_size),
            .kernels = {.convolution = true},
            .is_recurrent = true,
            .fused_module = module};
  }

  std::string module;
  int64_t kernel_size = 0;
  bool bias = false;
};

}  // namespace zerotrain
