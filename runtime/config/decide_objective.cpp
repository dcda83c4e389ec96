// --objective and its flags.
#include <cmath>

#include "runtime/config/decide.h"
#include "runtime/config/decide_generation.h"

namespace zerotrain {
namespace {

// Refuses flags that the run's objective does not take, and names the objectives that do.
void refuse_unless(const auto& takes, const ObjectiveTraits& chosen, const auto&... flags) {
  if (std::invoke(takes, chosen)) return;
  std::vector<std::string> names;
  for (const ObjectiveTraits& objective : all_objectives()) {
    if (std::invoke(takes, objective)) names.emplace_back(objective.name);
  }
  refuse_all("it needs --objective " + alternatives(names), flags...);
}

void refuse_flags_of_other_objectives(const RunConfig& config, const ObjectiveTraits& traits) {
  refuse_unless(&ObjectiveTraits::takes_margin, traits, config.simpo_gamma);
  refuse_unless(&ObjectiveTraits::may_have_reference, traits, config.reference);
  if (traits.takes_teacher) config.beta.refuse("distillation chooses its KL with --divergence");
  refuse_unless(&ObjectiveTraits::beta, traits, config.beta);
  refuse_unless(&ObjectiveTraits::has_common_prefixes, traits, config.no_shared_prefixes);
}

// A config file may have the sampling settings for `generate`, so only their flags are refused.
void refuse_training_flags_of_other_objectives(const RunConfig& config,
                                               const ObjectiveTraits& traits) {
  refuse_unless(&ObjectiveTraits::takes_rewards, traits, config.reward, config.reward_weights,
                config.reward_timeout, config.loss_type, config.scale_rewards,
                config.num_iterations, config.clip_below, config.clip_above,
                config.mask_truncated_completions);
  refuse_unless(&ObjectiveTraits::takes_teacher, traits, config.teacher, config.quantize_teacher,
                config.divergence, config.on_policy);
  if (config.trains_on_own_answers()) return;
  for (const AnySetting* flag : std::initializer_list<const AnySetting*>{
           &config.chat, &config.system, &config.max_new_tokens, &config.num_generations,
           &config.temperature, &config.top_k, &config.top_p, &config.min_p,
           &config.repetition_penalty, &config.stop, &config.max_sequences, &config.cache_tokens,
           &config.log_completions}) {
    if (flag->is_imposed() && !(flag == &config.temperature && traits.takes_teacher))
      flag->refuse(
          "it is for generating answers, as --objective grpo and --on-policy do, or for plan "
          "--generate");
  }
}

void turn_off_noise(RunConfig& config, Architecture& model, const ObjectiveTraits& traits) {
  for (const RunConfig::Number* setting : {&config.router_aux_loss, &config.lora_dropout}) {
    if (setting->value_or(0) > 0)
      setting->reject(formatted("--objective {} trains without it. Leave it out", traits.name));
  }
  if (*config.fp8)
    config.fp8.reject(formatted(
        "--objective {} compares log-probabilities, which FP8 would disturb. Leave it out",
        traits.name));
  model.balancing_weight = 0;
  config.no_dropout.set(true);
}

// The record gets absolute paths, since a resumed run may start in another working directory.
std::vector<RewardSpec> decide_rewards(RunConfig& config) {
  std::vector<RewardSpec> rewards;
  std::vector<std::string> texts;
  for (const std::string& text : *config.reward) {
    RewardSpec reward = RewardSpec::parse(text);
    reward.name = reward.function;
    for (int number = 2; std::ranges::count(rewards, reward.name, &RewardSpec::name) > 0; ++number)
      reward.name = formatted("{}_{}", reward.function, number);
    texts.push_back(rewards.emplace_back(std::move(reward)).text());
  }
  if (config.reward.given()) config.reward.set(texts);
  if (!config.reward_weights.given()) return rewards;
  const std::vector<double> weights = numbers_in(config.reward_weights);
  if (weights.size() != rewards.size() ||
      std::ranges::any_of(weights, [](double weight) { return std::isnan(weight); }))
    config.reward_weights.reject(formatted(
        "it must have a number for each entry of --reward, which has {}", rewards.size()));
  for (size_t i = 0; i < rewards.size(); ++i) rewards[i].weight = weights[i];
  return rewards;
}

PolicyOptions decide_policy(RunConfig& config, const GenerationSettings& rollouts, Log& log) {
  if (rollouts.answers < 2)
    config.num_generations.reject(
        "GRPO compares the answers to each prompt, so it needs at least 2");
  if (*config.beta == 0)
    config.reference.refuse("GRPO has a reference only for its KL term. Add --beta");
  if (*config.num_iterations == 1 &&
      (config.clip_below.is_imposed() || config.clip_above.is_imposed()))
    log.note("--epsilon and --epsilon-high have no effect without --num-iterations above 1");
  return {.normalisation = config.loss_type.decide(),
          .scaling = config.scale_rewards.decide(),
          .clip_below = *config.clip_below,
          .clip_above = config.clip_above.value_or(*config.clip_below),
          .iterations = *config.num_iterations,
          .masks_cut_off = *config.mask_truncated_completions};
}

}  // namespace

ObjectiveOptions decide_objective(RunConfig& config, StoredModel& model, bool training, Log& log) {
  constexpr int64_t kUsualGroup = 8;
  ObjectiveOptions options{*config.objective};
  const ObjectiveTraits& traits = options.traits();
  refuse_flags_of_other_objectives(config, traits);
  if (traits.needs_exact_log_probabilities) turn_off_noise(config, model.architecture, traits);
  if (const auto& default_lrs = traits.learning_rates)
    config.lr.decide(config.lora_rank.given() || model.adapter ? default_lrs->lora
                                                               : default_lrs->full);
  if (traits.beta) options.beta = config.beta.decide(*traits.beta);
  if (traits.takes_pairs && options.beta == 0) config.beta.reject("it must be a number above 0");
  if (traits.takes_margin) options.margin = config.simpo_gamma.decide();
  options.shares_prefixes = traits.has_common_prefixes() && !*config.no_shared_prefixes &&
                            model.architecture.can_share_prefixes();
  if (!training) return options;

  refuse_training_flags_of_other_objectives(config, traits);
  if (traits.takes_rewards || traits.takes_teacher)
    options.temperature = config.temperature.decide(1);
  if (options.temperature == 0)
    config.temperature.reject("training divides the logits by it, so it must be above 0");
  if (config.trains_on_own_answers())
    options.rollouts = decide_rollouts(config, traits.takes_rewards ? kUsualGroup : 1);
  if (traits.takes_rewards) {
    options.rewards = decide_rewards(config);
    options.policy = decide_policy(config, options.rollouts.value(), log);
  }
  if (traits.takes_teacher) {
    config.teacher.require();
    options.reverse_divergence = config.divergence.decide() == "reverse";
  }
  return options;
}

}  // namespace zerotrain
