// A network that tells the three arms of a spiral apart. It is plain LibTorch, and knows no
// zerotrain.
#pragma once

#include <ATen/ATen.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace spiral {

constexpr int64_t kArms = 3;
constexpr int64_t kWidth = 48;
constexpr int kDepth = 3;
constexpr int64_t kBatch = 96;
constexpr int kSteps = 40;

struct ResidualImpl final : torch::nn::Module {
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector{kWidth}));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 2 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(2 * kWidth, kWidth));
  torch::nn::Linear spare = register_module("spare", torch::nn::Linear(2, 2));  // never used

  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(norm(x)))); }
};
TORCH_MODULE(Residual);

// Each seeds itself, so that any program gets the same network.
inline torch::nn::Linear make_input() {
  at::manual_seed(0);
  return torch::nn::Linear(2, kWidth);
}

inline Residual make_layer(int index) {
  at::manual_seed(1 + index);
  return {};
}

inline torch::nn::Linear make_output() {
  at::manual_seed(1 + kDepth);
  return torch::nn::Linear(kWidth, kArms);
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
