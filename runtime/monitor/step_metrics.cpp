#include "runtime/monitor/step_metrics.h"

#include <cmath>

#include "engine/engine_core.h"

namespace zerotrain {

Json metrics_of(const StepResult& result, double seconds) {
  Json metrics = {{"step", result.step},
                  {"loss", result.loss},
                  {"grad_norm", result.gradient_norm},
                  {"lr", result.learning_rate},
                  {"loss_scale", result.loss_scale},
                  {"skipped", result.skipped},
                  {"passes", result.passes},
                  {"step_time_s", seconds},
                  {"peak_memory_bytes", result.peak_memory_bytes},
                  {"peak_reserved_bytes", result.peak_reserved_bytes}};
  if (!result.non_finite_tensor.empty()) metrics["non_finite_tensor"] = result.non_finite_tensor;
  return metrics;
}

void show_step(const StepResult& result, const Json& metrics, bool dynamic_scale,
               Observer& observer) {
  if (!std::isfinite(result.gradient_norm) && !(dynamic_scale && std::isfinite(result.loss)))
    observer.warning(formatted("step {} is skipped: {}", result.step, describe_non_finite(result)));
  Metrics numbers = {{"skipped", result.skipped ? 1 : 0}};
  for (const auto& [name, value] : metrics.items()) {
    if (value.is_number()) numbers[name] = value;
  }
  observer.step_done(numbers);
}

}  // namespace zerotrain
