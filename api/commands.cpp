#include "runtime/commands/commands.h"

#include "api/world_access.h"

namespace zerotrain {

TrainingOutcome train(World& world, const Settings& settings, Observer& observer,
                      const Rewards& rewards) {
  Settings with_rewards = settings;
  for (const auto& [name, reward] : rewards) {
    if (RewardSpec::parse(name).kind != RewardSpec::Kind::kOfCaller)
      throw InputError("a reward cannot be called {}, which means another reward. Rename it", name);
    std::vector<std::string>& names = with_rewards.flags["reward"];
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  Job& job = WorldAccess::job_of(world);
  return train(agreed_config(with_rewards, job, observer), rewards, job, observer);
}

std::string evaluate(World& world, const Settings& settings, Observer& observer) {
  Job& job = WorldAccess::job_of(world);
  return indented(evaluate(agreed_config(settings, job, observer), job, observer));
}

std::string generate(World& world, const Settings& settings, Observer& observer) {
  Job& job = WorldAccess::job_of(world);
  return indented(generate(agreed_config(settings, job, observer), job, observer));
}

void chat(World& world, const Settings& settings, const Conversant& user, Observer& observer) {
  Job& job = WorldAccess::job_of(world);
  chat(agreed_config(settings, job, observer), user, job, observer);
}

std::string plan(const Settings& settings, Log& log) {
  return indented(plan(RunConfig(settings, log), log));
}

std::string preview_data(const Settings& settings, int64_t shown, Log& log) {
  return indented(preview_data(RunConfig(settings, log), shown, log));
}

}  // namespace zerotrain
