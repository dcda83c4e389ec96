// A whole fine-tune on two ranks: example_finetune MODEL DATA OUTPUT
#include <zerotrain/commands.h>
#include <zerotrain/process.h>

#include <iostream>

namespace zt = zerotrain;

struct Progress final : zt::Observer {
  void step_done(const zt::Metrics& metrics) override {
    std::cout << "step " << metrics.at("step") << ", loss " << metrics.at("loss") << '\n';
  }
};

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  zt::use_tensor_arena();
  zt::Settings settings;
  settings.flag("model", argv[1]).flag("data", argv[2]).flag("output", argv[3]);
  settings.flag("nproc", 2).flag("max-steps", 10).set("zero_optimization.stage", 3);

  zt::Observer quiet;
  Progress progress;
  const auto run = [&](zt::World& world) {
    zt::train(world, settings, world.rank() == 0 ? progress : quiet);
  };
  const zt::Outcome outcome = zt::launch(settings, {argv, argv + argc}, run, quiet);
  std::cerr << outcome.error;
  return outcome.exit_status;
}
