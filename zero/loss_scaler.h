#pragma once

#include <cstdint>

namespace zerotrain {

// The default is no scaling.
struct LossScaleOptions {
  bool dynamic = false;
  double initial_scale = 1;
  double minimum_scale = 1;
  int64_t window = 1000;   // steps without overflow between doublings
  int64_t hysteresis = 2;  // overflows before the first halving
  bool consecutive_hysteresis = false;
};

// Keeps fp16 gradients in range, by DeepSpeed's rules.
class LossScaler {
 public:
  struct State {
    double scale = 1;
    int64_t overflow_budget = 0;
    int64_t clean_steps = 0;
  };

  explicit LossScaler(const LossScaleOptions& options)
      : options_(options), state_{options.initial_scale, options.hysteresis} {}

  double scale() const { return state_.scale; }
  const State& state() const { return state_; }
  // A fixed scale stays as configured.
  void restore(const State& state);

  // Call once a step. Throws DivergenceError if the gradients overflow at the minimum scale.
  void update(bool overflowed);

 private:
  LossScaleOptions options_;
  State state_;
};

}  // namespace zerotrain
