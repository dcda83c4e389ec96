// Trains with GRPO on a reward that is written in C++: the number of tokens with even ids.
//   example_grpo MODEL PROMPTS OUTPUT
#include <zerotrain/commands.h>

#include <algorithm>
#include <iostream>

namespace zt = zerotrain;

namespace {

bool is_even(int32_t id) { return id % 2 == 0; }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  zt::Settings settings;
  settings.flag("model", argv[1]).flag("data", argv[2]).flag("output", argv[3]).flag("nproc", 2);
  settings.flag("objective", "grpo").flag("max-new-tokens", 4).flag("max-steps", 30);
  settings.flag("lr", 3e-3);

  zt::Observer quiet;
  const zt::Reward even = [](const zt::RewardBatch& batch) {
    zt::RewardScores scores;
    for (const zt::AnsweredPrompt& prompt : batch.prompts) {
      for (const zt::AnsweredPrompt::Answer& answer : prompt.answers)
        scores.rewards.emplace_back(std::ranges::count_if(answer.ids, is_even));
    }
    return scores;
  };
  const auto run = [&](zt::World& world) { zt::train(world, settings, quiet, {{"even", even}}); };
  const zt::Outcome outcome = zt::launch(settings, {argv, argv + argc}, run, quiet);
  std::cerr << outcome.error;
  return outcome.exit_status;
}
