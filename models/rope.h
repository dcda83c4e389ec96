// Rotary position embeddings.
#pragma once

#include "core/aten.h"

namespace zerotrain {

class ModelConfig;

// From `rope_theta` and `rope_scaling`, or from `rope_parameters` as transformers 5 writes them.
std::vector<float> read_rotary_frequencies(const ModelConfig& config, int64_t head_size);

// The cosines and sines of each token's angles: fp32 [2, tokens, frequencies].
at::Tensor rotary_table(const std::vector<float>& frequencies, const at::Tensor& positions);

// Rotates feature i of each head of `x` [tokens, heads, head_size] with feature i + head_size / 2.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& table);

}  // namespace zerotrain
