#include "runtime/engine/schedules.h"

#include <cmath>
#include <numbers>

#include "runtime/config/flags.h"

namespace zerotrain {
namespace {

// The "scheduler.params" section.
class Parameters {
 public:
  Parameters(Config& config, std::optional<int64_t> total_steps)
      : config_(config), total_steps_(total_steps) {}

  static std::string key(std::string_view name) { return formatted("scheduler.params.{}", name); }

  double number(std::string_view name, std::optional<double> fallback, Bounds bounds = {}) {
    return config_.number(key(name), fallback, bounds);
  }
  bool boolean(std::string_view name, bool fallback) {
    return config_.boolean(key(name), fallback);
  }

  double optimizer_rate() { return config_.number("optimizer.params.lr", std::nullopt); }
  double peak_rate(std::string_view name) { return number(name, optimizer_rate()); }

  double total_steps() {
    const std::string name = key("total_num_steps");
    return static_cast<double>(
        config_.integer(name, config_.is_decided(name) ? 0 : run_length(name)));
  }

  double warmup_steps() {
    const std::string name = key("warmup_num_steps");
    const double given = config_.number(name, config_.is_auto(name) ? 0 : 1000);
    if (given > 0 && given < 1)
      config_.set(name, std::ceil(given * static_cast<double>(run_length(name))));
    const int64_t steps = config_.integer(name, std::nullopt);
    return static_cast<double>(steps == 1 ? 2 : steps);  // as DeepSpeed does, since ln 1 is 0
  }

  bool warms_up_linearly() {
    return config_.choice(key("warmup_type"), "log", {"log", "linear"}) == "linear";
  }

  int64_t head_start() {
    return config_.integer(key("last_batch_iteration"), -1, Bounds::at_least(-1)) + 1;
  }

 private:
  int64_t run_length(const std::string& needed_by) const {
    if (!total_steps_)
      config_.reject(needed_by,
                     "so it needs the run's length. Give a number, or the flag max-steps");
    return *total_steps_;
  }

  Config& config_;
  std::optional<int64_t> total_steps_;
};

// DeepSpeed steps its scheduler after the update, so the warm-up family sees k = updates - 1, and
// its first two steps both run at the starting rate.
struct Warmup {
  explicit Warmup(Parameters& parameters)
      : steps(parameters.warmup_steps()), linear(parameters.warms_up_linearly()) {}

  static double iteration(int64_t updates) {
    return static_cast<double>(std::max<int64_t>(updates - 1, 0));
  }
  double fraction(double k) const { return linear ? k / steps : std::log(k + 1) / std::log(steps); }

  double steps;
  bool linear;
};

Schedule warmup_lr(Parameters& parameters) {
  const Warmup warmup(parameters);
  const double low = parameters.number("warmup_min_lr", 0);
  const double high = parameters.peak_rate("warmup_max_lr");
  return [=](int64_t updates, OptimizerOptions& optimizer) {
    const double k = Warmup::iteration(updates);
    optimizer.learning_rate = std::lerp(low, high, k < warmup.steps ? warmup.fraction(k) : 1);
  };
}

Schedule warmup_decay_lr(Parameters& parameters) {
  const Warmup warmup(parameters);
  const double low = parameters.number("warmup_min_lr", 0);
  const double high = parameters.peak_rate("warmup_max_lr");
  const double total = parameters.total_steps();
  return [=](int64_t updates, OptimizerOptions& optimizer) {
    const double k = Warmup::iteration(updates);
    const double left = std::max(0.0, (total - k) / std::max(1.0, total - warmup.steps));
    optimizer.learning_rate = std::lerp(low, high, k < warmup.steps ? warmup.fraction(k) : left);
  };
}

Schedule warmup_cosine_lr(Parameters& parameters) {
  const Warmup warmup(parameters);
  const double start = parameters.number("warmup_min_ratio", 0);
  const double end = parameters.number("cos_min_ratio", 1e-4);
  const double total = parameters.total_steps();
  return [=](int64_t updates, OptimizerOptions& optimizer) {
    const double k = Warmup::iteration(updates);
    if (k < warmup.steps) {
      optimizer.learning_rate *= updates == 0 ? 0 : std::lerp(start, 1.0, warmup.fraction(k));
      return;
    }
    const double done =
        (static_cast<double>(updates) - warmup.steps) / std::max(1.0, total - warmup.steps);
    optimizer.learning_rate *=
        std::lerp(end, 1.0, (1 + std::cos(std::numbers::pi * std::min(done, 1.0))) / 2);
  };
}

Schedule lr_range_test(Parameters& parameters) {
  const double low = parameters.peak_rate("lr_range_test_min_lr");
  const double size = parameters.number("lr_range_test_step_size", 2000, Bounds::positive());
  const double rate = parameters.number("lr_range_test_step_rate", 1);
  const bool staircase = parameters.boolean("lr_range_test_staircase", false);
  return [=](int64_t updates, OptimizerOptions& optimizer) {
    const double intervals = static_cast<double>(updates) / size;
    optimizer.learning_rate = low * (1 + rate * (staircase ? std::floor(intervals) : intervals));
  };
}

Schedule one_cycle(Parameters& parameters) {
  const double low = parameters.number("cycle_min_lr", std::nullopt);
  const double high = parameters.peak_rate("cycle_max_lr");
  const double rise = parameters.number("cycle_first_step_size", 2000, Bounds::positive());
  const double fall = parameters.number("cycle_second_step_size", rise);
  const double rise_stairs = parameters.number("cycle_first_stair_count", 0);
  const double fall_stairs = parameters.number("cycle_second_stair_count", rise_stairs);
  const double decay_size = parameters.number("decay_step_size", 0);
  const double rate_decay = parameters.number("decay_lr_rate", 0);
  const bool cycles_momentum = parameters.boolean("cycle_momentum", true);
  const double low_momentum = parameters.number("cycle_min_mom", 0.8, Bounds::below_one());
  const double high_momentum = parameters.number("cycle_max_mom", 0.9, Bounds::below_one());
  const double momentum_decay = parameters.number("decay_mom_rate", 0);
  return [=](int64_t updates, OptimizerOptions& optimizer) {
    const auto n = static_cast<double>(updates);
    double momentum = 0;
    if (n <= rise + fall) {
      const double stairs = n <= rise ? rise_stairs : fall_stairs;
      double height = n <= rise ? n / rise : (rise + fall - n) / fall;
      if (stairs > 0) height = std::floor(height * stairs + 1e-9) / stairs;
      optimizer.learning_rate = std::lerp(low, high, height);
      momentum = updates == 0 ? low_momentum : std::lerp(high_momentum, low_momentum, height);
    } else {
      const double intervals = decay_size > 0 ? (n - rise - fall) / decay_size : 0;
      optimizer.learning_rate = low / (1 + rate_decay * intervals);
      momentum = high_momentum * (1 + momentum_decay * intervals);
    }
    if (cycles_momentum) {
      optimizer.beta1 = momentum;
      optimizer.beta2 = 0.99;
    }
  };
}

struct Scheduler {
  std::string name;
  Schedule (*read)(Parameters&);
  std::string rate_parameter;  // the one that --lr sets, beside the optimizer's
  std::vector<std::string> parameters;
};

const std::vector<Scheduler>& registry() {
  static const std::vector<Scheduler> kSchedulers = {
      {"WarmupLR",
       warmup_lr,
       "warmup_max_lr",
       {"warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type"}},
      {"WarmupDecayLR",
       warmup_decay_lr,
       "warmup_max_lr",
       {"warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type", "total_num_steps"}},
      {"WarmupCosineLR",
       warmup_cosine_lr,
       "",
       {"warmup_min_ratio", "cos_min_ratio", "warmup_num_steps", "warmup_type", "total_num_steps"}},
      {"LRRangeTest",
       lr_range_test,
       "lr_range_test_min_lr",
       {"lr_range_test_min_lr", "lr_range_test_step_size", "lr_range_test_step_rate",
        "lr_range_test_staircase"}},
      {"OneCycle",
       one_cycle,
       "cycle_max_lr",
       {"cycle_min_lr", "cycle_max_lr", "cycle_first_step_size", "cycle_second_step_size",
        "cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size", "decay_lr_rate",
        "cycle_momentum", "cycle_min_mom", "cycle_max_mom", "decay_mom_rate"}},
  };
  return kSchedulers;
}

}  // namespace

std::vector<std::string> schedule_names() {
  std::vector<std::string> names;
  for (const Scheduler& scheduler : registry()) names.push_back(scheduler.name);
  return names;
}

std::vector<std::string> schedule_parameter_names(const Json& type) {
  const auto is_named = [&](const Scheduler& each) {
    return lowercase(as_typed(type)) == lowercase(each.name);
  };
  const bool known = std::ranges::any_of(registry(), is_named);
  std::vector<std::string> names = {"last_batch_iteration"};
  for (const Scheduler& scheduler : registry()) {
    if (known && !is_named(scheduler)) continue;
    names.insert(names.end(), scheduler.parameters.begin(), scheduler.parameters.end());
  }
  return names;
}

Schedule read_schedule(Config& config, std::optional<int64_t> total_steps, Log& log) {
  const std::string warmup_flag = flag_key("warmup-steps");
  if (!config.is_decided("scheduler") || config.value("scheduler").empty()) {
    if (!config.is_decided(warmup_flag))
      return [](int64_t /*updates*/, OptimizerOptions& /*optimizer*/) {};
    config.set("scheduler", {{"type", "WarmupLR"}, {"params", {{"warmup_type", "linear"}}}});
  }
  const std::string type = config.choice("scheduler.type", std::nullopt, schedule_names());
  const Scheduler& scheduler = *std::ranges::find(registry(), type, &Scheduler::name);

  if (config.is_decided(warmup_flag) &&
      std::ranges::count(scheduler.parameters, "warmup_num_steps") == 0) {
    config.reject(warmup_flag, formatted("the scheduler {} has no warm-up, so leave it out", type));
  }
  move_flag(config, "warmup-steps", Parameters::key("warmup_num_steps"), log);
  Parameters parameters(config, total_steps);
  if (config.is_imposed("optimizer.params.lr") && !scheduler.rate_parameter.empty()) {
    config.impose(Parameters::key(scheduler.rate_parameter), parameters.optimizer_rate(), "--lr",
                  log);
  }
  return [schedule = scheduler.read(parameters), head_start = parameters.head_start()](
             int64_t updates, OptimizerOptions& optimizer) {
    schedule(updates + head_start, optimizer);
  };
}

}  // namespace zerotrain
