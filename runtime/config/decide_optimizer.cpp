// The "optimizer" section. Except for the learning rate, an absent value takes DeepSpeed's default,
// and "auto" takes the Hugging Face Trainer's.
#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

void decide_betas(RunConfig& config, OptimizerOptions& options) {
  if (const Json betas = config.betas.decide(); !betas.is_array() || betas.size() != 2)
    config.betas.reject("it must be a list of two numbers, such as [0.9, 0.999]");
  const auto beta = [&](size_t index) {
    return *config.betas.part<RunConfig::Number>(std::to_string(index),
                                                 {config.betas.rules().fallback[index], kBelowOne});
  };
  options.beta1 = beta(0);
  options.beta2 = beta(1);
  config.betas.set({options.beta1, options.beta2});
}

// Returns the default weight decay.
double decide_adam(RunConfig& config, bool adam_w, OptimizerOptions& adam) {
  decide_betas(config, adam);
  adam.decoupled_decay = config.adam_w_mode.decide() || adam_w;
  adam.epsilon = config.epsilon.decide();
  adam.bias_correction = config.bias_correction.decide();
  return config.torch_adam.decide() && adam.decoupled_decay && !config.weight_decay.is_auto() ? 0.01
                                                                                              : 0;
}

void decide_sgd(RunConfig& config, OptimizerOptions& sgd) {
  sgd.kind = OptimizerKind::kSgd;
  sgd.decoupled_decay = false;
  sgd.momentum = config.momentum.decide();
  sgd.dampening = config.dampening.decide();
  sgd.nesterov = config.nesterov.decide();
  if (sgd.nesterov && (sgd.momentum == 0 || sgd.dampening > 0))
    config.nesterov.reject("it needs a momentum above 0, and no dampening");
}

}  // namespace

OptimizerOptions decide_optimizer(RunConfig& config) {
  config.check_parameter_names();
  const std::string type = config.optimizer_type.decide();
  for (const AnySetting* setting : config.all()) {
    if (setting->key().starts_with(config.optimizer.key()) && !setting->is_parameter_of(type))
      setting->refuse(formatted("{} has no such parameter. Remove it", type));
  }

  OptimizerOptions options;
  double default_decay = 0;
  if (type == "SGD") {
    decide_sgd(config, options);
  } else if (type == "Lion") {
    options.kind = OptimizerKind::kLion;
    decide_betas(config, options);
  } else {
    default_decay = decide_adam(config, type != "Adam", options);
  }
  options.learning_rate = config.lr.decide();
  options.weight_decay = config.weight_decay.decide(default_decay);
  options.decay_biases_and_norms = !config.spare_biases_and_norms.decide(!*config.optimizer);
  return options;
}

}  // namespace zerotrain
