// For tests/e2e/api/test_examples.py: trains the example's network with LibTorch alone. Prints each
// step's loss, and then the output layer's weights.
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <iostream>
#include <span>

#include "examples/spiral.h"

int main() try {
  torch::nn::Sequential network(spiral::make_input());
  for (int i = 0; i < spiral::kDepth; ++i) network->push_back(spiral::make_layer(i));
  const torch::nn::Linear output = spiral::make_output();
  network->push_back(output);
  torch::optim::AdamW optimizer(network->parameters(),
                                torch::optim::AdamWOptions(0.003).weight_decay(0));
  for (int step = 0; step < spiral::kSteps; ++step) {
    const auto [points, arms] = spiral::batch_of(step);
    const at::Tensor loss = at::cross_entropy_loss(network->forward(points), arms);
    optimizer.zero_grad();
    loss.backward();
    torch::nn::utils::clip_grad_norm_(network->parameters(), 1);
    optimizer.step();
    std::cout << loss.item<double>() << '\n';
  }
  for (const float weight : std::span(output->weight.data_ptr<float>(), output->weight.numel()))
    std::cout << weight << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
