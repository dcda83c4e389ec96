// The learning-rate schedulers of DeepSpeed and of transformers' Trainer.
#pragma once

#include <functional>

#include "zero/optimizer.h"

namespace zerotrain {

// Sets the learning rate, and perhaps the betas, for the update that follows `updates` earlier
// ones. It has no state, so a resumed run needs only the count.
using Schedule = std::function<void(int64_t updates, OptimizerOptions& optimizer)>;

struct Warmup {
  double steps;
  bool linear;  // otherwise logarithmic
};

struct WarmupLr {
  void operator()(int64_t updates, OptimizerOptions& optimizer) const;

  Warmup warmup;
  double low;
  double high;
};

struct WarmupDecayLr {
  void operator()(int64_t updates, OptimizerOptions& optimizer) const;

  WarmupLr rise;
  double total_steps;
};

struct WarmupCosineLr {
  void operator()(int64_t updates, OptimizerOptions& optimizer) const;

  Warmup warmup;
  double first_ratio;
  double last_ratio;
  double total_steps;
};

struct LrRangeTest {
  void operator()(int64_t updates, OptimizerOptions& optimizer) const;

  double low;
  double interval;
  double growth;
  bool staircase;
};

struct OneCycle {
  void operator()(int64_t updates, OptimizerOptions& optimizer) const;

  double low;
  double high;
  double rise;  // in steps
  double fall;
  double rise_stairs;
  double fall_stairs;
  double decay_size;
  double lr_decay;
  bool cycles_momentum;
  double low_momentum;
  double high_momentum;
  double momentum_decay;
};

// The Trainer's schedules: a linear warm-up from 0, and then an optional decay.
struct TrainerLr {
  enum class Fall : uint8_t { kNone, kLinear, kCosine };

  void operator()(int64_t updates, OptimizerOptions& optimizer) const;

  double warmup_steps;
  Fall fall = Fall::kNone;
  double total_steps = 0;
  double last_ratio = 0;  // of the peak
};

}  // namespace zerotrain
