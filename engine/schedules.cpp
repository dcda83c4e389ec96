#include "engine/schedules.h"

#include <cmath>
#include <numbers>

namespace zerotrain {
namespace {

// DeepSpeed steps its scheduler after the update, so the warm-up family sees k = updates - 1, and
// its first two steps both run at the starting learning rate.
double warmup_iteration(int64_t updates) {
  return static_cast<double>(std::max<int64_t>(updates - 1, 0));
}

double warmed_up(const Warmup& warmup, double k) {
  if (k >= warmup.steps) return 1;
  return warmup.linear ? k / warmup.steps : std::log(k + 1) / std::log(warmup.steps);
}

}  // namespace

void WarmupLr::operator()(int64_t updates, OptimizerOptions& optimizer) const {
  optimizer.learning_rate = std::lerp(low, high, warmed_up(warmup, warmup_iteration(updates)));
}

void WarmupDecayLr::operator()(int64_t updates, OptimizerOptions& optimizer) const {
  const double k = warmup_iteration(updates);
  if (k < rise.warmup.steps) return rise(updates, optimizer);
  const double left = (total_steps - k) / std::max(1.0, total_steps - rise.warmup.steps);
  optimizer.learning_rate = std::lerp(rise.low, rise.high, std::max(0.0, left));
}

void WarmupCosineLr::operator()(int64_t updates, OptimizerOptions& optimizer) const {
  if (const double k = warmup_iteration(updates); k < warmup.steps) {
    optimizer.learning_rate *= updates == 0 ? 0 : std::lerp(first_ratio, 1.0, warmed_up(warmup, k));
    return;
  }
  const double done =
      (static_cast<double>(updates) - warmup.steps) / std::max(1.0, total_steps - warmup.steps);
  optimizer.learning_rate *=
      std::lerp(last_ratio, 1.0, (1 + std::cos(std::numbers::pi * std::min(done, 1.0))) / 2);
}

void LrRangeTest::operator()(int64_t updates, OptimizerOptions& optimizer) const {
  const double intervals = static_cast<double>(updates) / interval;
  optimizer.learning_rate = low * (1 + growth * (staircase ? std::floor(intervals) : intervals));
}

void OneCycle::operator()(int64_t updates, OptimizerOptions& optimizer) const {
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
    optimizer.learning_rate = low / (1 + lr_decay * intervals);
    momentum = high_momentum * (1 + momentum_decay * intervals);
  }
  if (cycles_momentum) {
    optimizer.beta1 = momentum;
    optimizer.beta2 = 0.99;
  }
}

void TrainerLr::operator()(int64_t updates, OptimizerOptions& optimizer) const {
  const auto n = static_cast<double>(updates);
  const double done = std::min((n - warmup_steps) / std::max(1.0, total_steps - warmup_steps), 1.0);
  if (n < warmup_steps) {
    optimizer.learning_rate *= n / warmup_steps;
  } else if (fall != Fall::kNone) {
    optimizer.learning_rate *=
        std::lerp(last_ratio, 1.0,
                  fall == Fall::kLinear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
  }
}

}  // namespace zerotrain
