// The "scheduler" section. A value that follows from the run's length or from another setting stays
// undecided in the config, so that it also follows a longer run or another learning rate.
#include <cmath>

#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

class SchedulerSection {
 public:
  SchedulerSection(RunConfig& config, std::optional<int64_t> total_steps, Log& log)
      : config_(config), total_steps_(total_steps), log_(log) {}

  Schedule decide(const std::string& type) {
    if (type == "constant") return TrainerLr{warmup_steps(0)};
    if (type == "linear")
      return TrainerLr{warmup_steps(0), TrainerLr::Fall::kLinear, decay_end(),
                       *config_.min_lr_rate};
    if (type == "cosine")
      return TrainerLr{warmup_steps(0), TrainerLr::Fall::kCosine, decay_end(),
                       *config_.min_lr_rate};
    if (type == "WarmupLR") return warmup_lr();
    if (type == "WarmupDecayLR") return WarmupDecayLr{warmup_lr(), decay_end()};
    if (type == "WarmupCosineLR") {
      return WarmupCosineLr{warmup(), config_.warmup_min_ratio.decide(),
                            config_.cos_min_ratio.decide(), decay_end()};
    }
    if (type == "LRRangeTest") {
      return LrRangeTest{learning_rate_of(config_.range_min_lr), config_.range_step_size.decide(),
                         config_.range_step_rate.decide(), config_.range_staircase.decide()};
    }
    return OneCycle{.low = config_.cycle_min_lr.decide(),
                    .high = learning_rate_of(config_.cycle_max_lr),
                    .rise = config_.cycle_rise.decide(),
                    .fall = config_.cycle_fall.value_or(*config_.cycle_rise),
                    .rise_stairs = config_.cycle_rise_stairs.decide(),
                    .fall_stairs = config_.cycle_fall_stairs.value_or(*config_.cycle_rise_stairs),
                    .decay_size = config_.decay_step_size.decide(),
                    .lr_decay = config_.decay_lr_rate.decide(),
                    .cycles_momentum = config_.cycle_momentum.decide(),
                    .low_momentum = config_.cycle_min_mom.decide(),
                    .high_momentum = config_.cycle_max_mom.decide(),
                    .momentum_decay = config_.decay_mom_rate.decide()};
  }

 private:
  WarmupLr warmup_lr() {
    return {warmup(), config_.warmup_min_lr.decide(), learning_rate_of(config_.warmup_max_lr)};
  }

  // The value of the scheduler's own learning-rate parameter. It defaults to the optimizer's
  // learning rate, and --lr overrides it.
  double learning_rate_of(RunConfig::Number& setting) {
    if (!setting.given()) return *config_.lr;
    if (config_.lr.is_imposed() && !config_.is_inherited(config_.lr))
      setting.impose(*config_.lr, "--lr", log_);
    return setting.decide();
  }

  double warmup_steps(double if_absent) {
    RunConfig::Number& setting = config_.warmup_steps;
    const double steps = setting.decide(setting.is_auto() ? 0 : if_absent);
    if (steps > 0 && steps < 1) return std::ceil(steps * static_cast<double>(run_length(setting)));
    if (steps != std::floor(steps)) setting.reject("it must be a whole number, or below 1");
    setting.set_count(steps);
    return steps;
  }

  Warmup warmup() {
    const double steps = warmup_steps(1000);
    // One warm-up step becomes two, as in DeepSpeed, since the log curve would divide by ln 1 = 0.
    return {steps == 1 ? 2 : steps, config_.warmup_type.decide() == "linear"};
  }

  double decay_end() {
    RunConfig::Integer& setting = config_.total_num_steps;
    return static_cast<double>(setting.given() ? setting.decide() : run_length(setting));
  }

  int64_t run_length(const AnySetting& needed_by) const {
    if (!total_steps_)
      needed_by.reject("so it needs the run's length. Give a number, or the flag max-steps");
    return *total_steps_;
  }

  RunConfig& config_;
  std::optional<int64_t> total_steps_;
  Log& log_;
};

}  // namespace

Schedule decide_schedule(RunConfig& config, std::optional<int64_t> total_steps, Log& log) {
  if (config.scheduler_type.is_by_flag()) {
    const RunConfig::Number warmup = config.warmup_steps;
    config.drop_other_schedulers_parameters();
    if (warmup.is_by_flag()) config.warmup_steps = warmup;
  } else if (!*config.scheduler && !config.scheduler_type.given()) {
    if (!config.warmup_steps.given()) return nullptr;
    config.scheduler_type.set("WarmupLR");
    config.warmup_type.set("linear");
  }
  const std::string type = config.scheduler_type.decide();
  if (!config.warmup_steps.is_parameter_of(type))
    config.warmup_steps.refuse(formatted("the scheduler {} has no warm-up, so leave it out", type));
  return [schedule = SchedulerSection(config, total_steps, log).decide(type),
          head_start = config.last_batch_iteration.decide() + 1](int64_t updates,
                                                                 OptimizerOptions& optimizer) {
    schedule(updates + head_start, optimizer);
  };
}

}  // namespace zerotrain
