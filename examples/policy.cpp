// Trains a policy from rewards with REINFORCE: here a language model learns to prefer tokens with
// even ids. Each replica samples its own answers.
//   example_policy MODEL
#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <zerotrain/engine.h>
#include <zerotrain/tokens.h>

#include <iostream>

namespace zt = zerotrain;

namespace {

constexpr int kSteps = 30;
constexpr int64_t kAnswers = 16;
constexpr int64_t kAnswerLength = 4;

using Answers = std::vector<std::vector<int32_t>>;

std::vector<zt::Sequence> sequences_of(const Answers& answers) {
  std::vector<zt::Sequence> sequences;
  for (const std::vector<int32_t>& tokens : answers) sequences.push_back({tokens, tokens});
  return sequences;
}

// Samples answers from the policy. Each answer starts with the token 1 as its prompt.
Answers sample(zt::Engine& policy) {
  const zt::GenerationOptions options{.max_new_tokens = kAnswerLength,
                                      .num_generations = kAnswers,
                                      .stop_ids = std::vector<int32_t>()};
  Answers answers;
  for (const zt::Completion& completion : policy.generate(Answers{{1}}, options)) {
    std::vector<int32_t>& tokens = answers.emplace_back(completion.ids);
    tokens.insert(tokens.begin(), 1);
  }
  return answers;
}

at::Tensor rewards_of(const Answers& answers) {
  std::vector<float> rewards;
  for (const std::vector<int32_t>& tokens : answers)
    rewards.push_back(
        static_cast<float>(std::ranges::count_if(tokens, [](int32_t id) { return id % 2 == 0; })) /
        kAnswerLength);
  return at::tensor(at::ArrayRef(rewards));
}

void train(zt::World& world, const std::string& model) {
  zt::Engine policy(world, zt::Settings()
                               .flag("model", model)
                               .flag("dtype", "fp32")
                               .flag("lr", 3e-3)
                               .flag("no-dropout"));
  for (int step = 0; step < kSteps; ++step) {
    const Answers answers = sample(policy);
    const at::Tensor rewards = rewards_of(answers).to(policy.device());
    const at::Tensor log_probabilities =
        policy.forward(zt::log_probability_batch(sequences_of(answers)))[0];
    const at::Tensor of_answers = log_probabilities.view({kAnswers, kAnswerLength}).sum(1);
    policy.backward(-((rewards - rewards.mean()) * of_answers).mean());
    policy.step();
    if (world.rank() == 0) std::cout << rewards.mean().item<float>() << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::vector<std::string> arguments(argv, argv + argc);
  zt::Observer quiet;
  const auto run = [&](zt::World& world) { train(world, arguments[1]); };
  const zt::Outcome outcome = zt::launch(zt::Settings().flag("nproc", 2), arguments, run, quiet);
  std::cerr << outcome.error;
  return outcome.exit_status;
}
