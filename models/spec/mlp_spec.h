#pragma once

#include "models/spec/sublayer_traits.h"

namespace zerotrain {

struct MlpSpec {
  SublayerTraits traits(int64_t hidden_size) const {
    return {.parameters =
                3.0 * static_cast<double>(intermediate_size) * static_cast<double>(hidden_size)};
  }

  std::vector<std::string> input_modules;  // gate and up, or one module for both, or just up
  std::string output_module;
  int64_t intermediate_size = 0;
  Activation activation = Activation::kSilu;
  bool gated = false;
  bool bias = false;
};

}  // namespace zerotrain
