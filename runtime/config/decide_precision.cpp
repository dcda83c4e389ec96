// What a run computes in, and sums in.
#include <cmath>

#include "runtime/config/decide.h"

namespace zerotrain {

DType decide_precision(RunConfig& config, const DeviceKind& device, Log& log) {
  if (const std::optional<DType> wanted = config.dtype.if_given()) {
    config.bf16.impose(*wanted == DType::kBf16, "--dtype", log);
    config.fp16.impose(*wanted == DType::kFp16, "--dtype", log);
  }
  const bool automatic = config.bf16.is_auto() || config.fp16.is_auto();
  if (*config.bf16 && *config.fp16)
    config.fp16.reject("so is bf16.enabled, and only one of them can be");

  DType dtype = DType::kFp32;
  if (*config.bf16 || (!*config.fp16 && automatic && !config.bf16.given() && device.has_bf16)) {
    dtype = DType::kBf16;
  } else if (*config.fp16 || (automatic && !config.fp16.given() && device.gpu)) {
    dtype = DType::kFp16;
  }
  if (dtype == DType::kBf16 && device.gpu && !device.has_bf16)
    config.bf16.reject(formatted("the {} has no bf16. Use --dtype fp16", device.name));
  config.bf16.set(dtype == DType::kBf16);
  config.fp16.set(dtype == DType::kFp16);
  return dtype;
}

LossScaleOptions decide_loss_scale(RunConfig& config, DType dtype) {
  if (dtype != DType::kFp16) return {};
  if (const double fixed = config.loss_scale.decide(); fixed > 0) return {.initial_scale = fixed};
  return {.dynamic = true,
          .initial_scale = std::exp2(config.initial_scale_power.decide()),
          .minimum_scale = config.min_loss_scale.decide(),
          .window = config.loss_scale_window.decide(),
          .hysteresis = config.hysteresis.decide(),
          .consecutive_hysteresis = config.consecutive_hysteresis.decide()};
}

// A step of one micro-batch has no sum, so its record does not bind a run that has one.
void record_gradient_sums(RunConfig& config, const ZeroOptions& zero, Log& log) {
  if (!zero.accumulates || !zero.training) return;
  config.sum_dtype.set(zero.sum_dtype());
  if (zero.sum_dtype() == DType::kFp32) return;
  log.note(formatted(
      "the micro-batches' gradients are summed in {}, rounded up or down at random so that there "
      "is no bias",
      name_of(zero.sum_dtype())));
}

}  // namespace zerotrain
