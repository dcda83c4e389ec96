#pragma once

#include "models/model_config.h"

namespace zerotrain {

// From `rope_theta` and `rope_scaling`, or from `rope_parameters` as transformers 5 writes them.
std::vector<float> read_rotary_frequencies(const ModelConfig& config, int64_t head_size);

}  // namespace zerotrain
