// --objective and its flags.
#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

// Refuses a flag that the run's objective does not take, and names the objectives that do.
void refuse_unless(const auto& takes, const ObjectiveTraits& chosen, const AnySetting& flag) {
  if (std::invoke(takes, chosen)) return;
  std::vector<std::string> names;
  for (const ObjectiveTraits& objective : all_objectives()) {
    if (std::invoke(takes, objective)) names.emplace_back(objective.name);
  }
  flag.refuse("it needs --objective " + alternatives(names));
}

}  // namespace

ObjectiveOptions decide_objective(RunConfig& config, StoredModel& model) {
  ObjectiveOptions options{*config.objective};
  const ObjectiveTraits& traits = options.traits();
  refuse_unless(&ObjectiveTraits::takes_margin, traits, config.simpo_gamma);
  refuse_unless(&ObjectiveTraits::takes_reference, traits, config.reference);
  refuse_unless(&ObjectiveTraits::beta, traits, config.beta);
  if (traits.needs_exact_log_probabilities) {
    for (const RunConfig::Number* setting : {&config.router_aux_loss, &config.lora_dropout}) {
      if (setting->value_or(0) > 0)
        setting->reject(formatted("--objective {} trains without it. Leave it out", traits.name));
    }
    if (*config.fp8)
      config.fp8.reject(formatted(
          "--objective {} compares log-probabilities, which FP8 would disturb. Leave it out",
          traits.name));
    model.architecture.balancing_weight = 0;
    config.no_dropout.set(true);
  }
  if (const auto& default_lrs = traits.learning_rates)
    config.lr.decide(config.lora_rank.given() || model.adapter ? default_lrs->lora
                                                               : default_lrs->full);
  if (traits.beta) options.beta = config.beta.decide(*traits.beta);
  if (traits.takes_margin) options.margin = config.simpo_gamma.decide();
  return options;
}

}  // namespace zerotrain
