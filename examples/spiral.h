// A network that tells the three arms of a spiral apart. It is plain LibTorch, and does not depend
// on zerotrain.
#pragma once

#include <ATen/ATen.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace spiral {

constexpr int64_t kArms = 3;
constexpr int64_t kHiddenSize = 48;
constexpr int kDepth = 3;
constexpr int64_t kBatch = 96;
constexpr int kSteps = 40;

struct ResidualImpl final : torch::nn::Module {
  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(std::vector{kHiddenSize}));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kHiddenSize, 2 * kHiddenSize));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(2 * kHiddenSize, kHiddenSize));
  torch::nn::Linear unused = register_module("unused", torch::nn::Linear(2, 2));  // has no gradient

  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(norm(x)))); }
};
TORCH_MODULE(Residual);

// Each factory sets its own seed, so that every program gets the same network.
inline torch::nn::Linear make_input() {
  at::manual_seed(0);
  return torch::nn::Linear(2, kHiddenSize);
}

inline Residual make_layer(int index) {
  at::manual_seed(1 + index);
  return {};
}

inline torch::nn::Linear make_output() {
  at::manual_seed(1 + kDepth);
  return torch::nn::Linear(kHiddenSize, kArms);
}

// A step's points, and the arm of each.
inline std::pair<at::Tensor, at::Tensor> batch_of(int step) {
  const at::Tensor numbers = at::arange(step * kBatch, (step + 1) * kBatch);
  const at::Tensor arms = numbers % kArms;
  const at::Tensor radii = 0.2 + (numbers * 0.618034).frac();
  const at::Tensor angles = 3 * radii + 2.094395 * arms;
  return {at::stack({radii * angles.cos(), radii * angles.sin()}, 1), arms};
}

}  // namespace spiral
