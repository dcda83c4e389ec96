#include "zero/loss_scaler.h"

#include <algorithm>

#include "core/error.h"

namespace zerotrain {

void LossScaler::restore(const State& state) {
  if (options_.dynamic) state_ = state;
}

void LossScaler::update(bool overflowed) {
  if (!options_.dynamic) return;
  if (!overflowed) {
    const bool grows = state_.clean_steps > 0 && state_.clean_steps % options_.window == 0;
    if (grows) state_.scale *= 2;
    if (grows || options_.consecutive_hysteresis) state_.overflow_budget = options_.hysteresis;
    ++state_.clean_steps;
    return;
  }
  state_.clean_steps = 0;
  if (state_.overflow_budget > 1) {
    --state_.overflow_budget;
  } else if (state_.scale > options_.minimum_scale) {
    state_.scale = std::max(state_.scale / 2, options_.minimum_scale);
  } else {
    throw DivergenceError(
        "fp16 gradients still overflow at the minimum loss scale of {}. Train in bf16 or fp32 "
        "(--dtype), or lower the learning rate",
        options_.minimum_scale);
  }
}

}  // namespace zerotrain
