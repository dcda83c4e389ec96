// Trains torch::nn modules under ZeRO, with a loop and a loss of its own:
//   example_custom_model OUTPUT [KEY=VALUE...]
#include <zerotrain/engine.h>
#include <zerotrain/module_block.h>

#include <iostream>

#include "spiral.h"

namespace zt = zerotrain;

namespace {

void train_spiral(zt::World& world, const zt::Settings& settings,
                  const std::filesystem::path& out) {
  zt::Model blocks = {zt::wrap("input", spiral::make_input)};
  for (int i = 0; i < spiral::kDepth; ++i)
    blocks.push_back(zt::wrap("layer" + std::to_string(i), [i] { return spiral::make_layer(i); }));
  blocks.push_back(zt::wrap("output", spiral::make_output));
  zt::Engine engine(world, blocks, settings);

  const auto own = [&](const at::Tensor& all) { return all.chunk(world.size())[world.rank()]; };
  for (int step = 0; step < spiral::kSteps; ++step) {
    const auto [points, arms] = spiral::batch_of(step);
    const zt::Tensors logits = engine.forward({.inputs = {own(points)}});
    engine.backward(at::cross_entropy_loss(logits[0], own(arms).to(engine.device())));
    const std::optional<zt::StepResult> result = engine.step();
    if (result && world.rank() == 0) std::cout << result->loss << '\n';
  }
  engine.save(out / "checkpoints");
  engine.export_model(out / "model");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  zt::Settings settings{.config_json = R"({
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.003}},
    "zerotrain": {"nproc": 2}
  })"};
  settings.assignments = {argv + 2, argv + argc};

  zt::Observer quiet;
  const auto run = [&](zt::World& world) { train_spiral(world, settings, argv[1]); };
  const zt::Outcome outcome = zt::launch(settings, {argv, argv + argc}, run, quiet);
  std::cerr << outcome.error;
  return outcome.exit_status;
}
