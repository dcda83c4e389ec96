// The "optimizer" section. But for the rate, an absent value is DeepSpeed's default, and "auto" is
// the Hugging Face Trainer's.
#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"

namespace zerotrain {
namespace {

std::string key(std::string_view name) { return formatted("optimizer.params.{}", name); }

void read_betas(Config& config, OptimizerOptions& options) {
  if (!config.is_decided(key("betas"))) config.set(key("betas"), {options.beta1, options.beta2});
  if (const Json& betas = config.value(key("betas")); !betas.is_array() || betas.size() != 2)
    config.reject(key("betas"), "it must be a list of two numbers, such as [0.9, 0.999]");
  options.beta1 = config.number(key("betas.0"), options.beta1, Bounds::below_one());
  options.beta2 = config.number(key("betas.1"), options.beta2, Bounds::below_one());
}

// Returns the default weight decay.
double read_adam(Config& config, bool adam_w, OptimizerOptions& adam) {
  read_betas(config, adam);
  adam.decoupled_decay = config.boolean(key("adam_w_mode"), true) || adam_w;
  adam.epsilon = config.number(key("eps"), adam.epsilon, Bounds::positive());
  adam.bias_correction = config.boolean(key("bias_correction"), true);
  const bool torch_default = config.boolean(key("torch_adam"), false) && adam.decoupled_decay &&
                             !config.is_auto(key("weight_decay"));
  return torch_default ? 0.01 : 0;
}

void read_sgd(Config& config, OptimizerOptions& sgd) {
  sgd.kind = OptimizerKind::kSgd;
  sgd.decoupled_decay = false;
  sgd.momentum = config.number(key("momentum"), 0, Bounds::below_one());
  sgd.dampening = config.number(key("dampening"), 0, Bounds::below_one());
  sgd.nesterov = config.boolean(key("nesterov"), false);
  if (sgd.nesterov && (sgd.momentum == 0 || sgd.dampening > 0))
    config.reject(key("nesterov"), "it needs a momentum above 0, and no dampening");
}

void refuse_foreign_parameters(const Config& config, const std::string& type,
                               const std::vector<std::string>& own) {
  for (const std::string name : {"betas", "eps", "bias_correction", "adam_w_mode", "torch_adam",
                                 "momentum", "dampening", "nesterov"}) {
    if (config.is_decided(key(name)) && std::ranges::count(own, name) == 0)
      config.reject(key(name), formatted("{} has no such parameter. Remove it", type));
  }
}

}  // namespace

std::vector<std::string> optimizer_names() { return {"Adam", "AdamW", "Lion", "SGD"}; }

OptimizerOptions read_optimizer(Config& config, Log& log) {
  const bool has_section = config.is_decided("optimizer") && !config.value("optimizer").empty();
  const std::string type = config.choice("optimizer.type", "AdamW", optimizer_names());
  move_flag(config, "lr", key("lr"), log);
  move_flag(config, "weight-decay", key("weight_decay"), log);

  OptimizerOptions options;
  double default_decay = 0;
  if (type == "SGD") {
    refuse_foreign_parameters(config, type, {"momentum", "dampening", "nesterov"});
    read_sgd(config, options);
  } else if (type == "Lion") {
    refuse_foreign_parameters(config, type, {"betas"});
    options.kind = OptimizerKind::kLion;
    read_betas(config, options);
  } else {
    refuse_foreign_parameters(config, type,
                              {"betas", "eps", "bias_correction", "adam_w_mode", "torch_adam"});
    default_decay = read_adam(config, type == "AdamW", options);
  }
  options.learning_rate = config.number(key("lr"), options.learning_rate);
  options.weight_decay = config.number(key("weight_decay"), default_decay);
  options.decay_biases_and_norms =
      !config.boolean(flag_key("spare-biases-and-norms"), !has_section);
  return options;
}

}  // namespace zerotrain
