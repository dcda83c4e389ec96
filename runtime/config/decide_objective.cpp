// --objective and its flags, with TRL's defaults.
#include "runtime/config/decide.h"

namespace zerotrain {

std::optional<Preference> decide_objective(RunConfig& config, StoredModel& model) {
  const Objective objective = *config.objective;
  const bool is_simpo = objective == Objective::kSimpo;
  if (!is_simpo) config.simpo_gamma.refuse("it needs --objective simpo");
  if (is_simpo || objective == Objective::kSft)
    config.reference.refuse("it needs --objective dpo or ipo");
  if (objective == Objective::kSft) {
    config.beta.refuse("it needs --objective dpo, ipo or simpo");
    return std::nullopt;
  }
  for (const RunConfig::Number* setting : {&config.router_aux_loss, &config.lora_dropout}) {
    if (setting->value_or(0) > 0)
      setting->reject("training on pairs has no such thing. Leave it out");
  }
  model.architecture.balancing_weight = 0;
  config.no_dropout.set(true);
  config.lr.decide(config.lora_rank.given() || model.adapter ? 1e-5 : 1e-6);
  return Preference{objective, config.beta.decide(is_simpo ? 2 : 0.1),
                    is_simpo ? config.simpo_gamma.decide() : 0};
}

}  // namespace zerotrain
