// The compute dtype, FP8, the loss scale and the gradient accumulation dtype.
#include <cmath>

#include "runtime/config/decide.h"

namespace zerotrain {

namespace {

// A model that was not trained in bf16 may not tolerate it: Pythia's perplexity grows fivefold.
DType automatic_precision(const RunConfig& config, const DeviceKind& device,
                          std::optional<DType> of_model, Log& log) {
  std::vector<DType> fastest_first;
  if (!config.bf16.given() && device.has_bf16) fastest_first.push_back(DType::kBf16);
  if (!config.fp16.given() && device.gpu) fastest_first.push_back(DType::kFp16);
  fastest_first.push_back(DType::kFp32);
  const DType fastest = fastest_first.front();
  // 16-bit optimizer state needs training in bf16, so it overrides the model's dtype.
  if (!of_model || !is_coarser(fastest, *of_model) || *config.bf16_masters || *config.bf16_moments)
    return fastest;
  const DType chosen = *std::find_if(fastest_first.begin(), fastest_first.end() - 1,
                                     [&](DType dtype) { return !is_coarser(dtype, *of_model); });
  if (chosen != fastest && chosen == DType::kFp32) {
    log.note(
        formatted("the model is in {}, so this computes in fp32. --dtype {} is faster and takes "
                  "less memory, if the model tolerates it",
                  name_of(*of_model), name_of(fastest)));
  }
  return chosen;
}

// The master weights are in fp32 either way, so autocast equals bf16.enabled or fp16.enabled.
void apply_autocast(RunConfig& config, const DeviceKind& device, Log& log) {
  const DType dtype = config.autocast_dtype.value_or(device.gpu ? DType::kFp16 : DType::kBf16);
  for (const auto& [enabled, own] :
       {std::pair(&config.bf16, DType::kBf16), {&config.fp16, DType::kFp16}}) {
    if (**enabled && own != dtype)
      enabled->reject(formatted("torch_autocast asks for {}. Enable only one", name_of(dtype)));
    enabled->reset();
    enabled->impose(own == dtype, "torch_autocast", log);
  }
}

}  // namespace

DType decide_precision(RunConfig& config, const DeviceKind& device, Log& log,
                       std::optional<DType> of_model) {
  if (const std::optional<DType> wanted = config.dtype.if_given()) {
    config.bf16.impose(*wanted == DType::kBf16, "--dtype", log);
    config.fp16.impose(*wanted == DType::kFp16, "--dtype", log);
  } else if (*config.autocast) {
    apply_autocast(config, device, log);
  }
  const bool automatic = config.bf16.is_auto() || config.fp16.is_auto();
  if (*config.bf16 && *config.fp16) config.fp16.reject("bf16.enabled is true too. Enable only one");

  const DType dtype = *config.bf16   ? DType::kBf16
                      : *config.fp16 ? DType::kFp16
                      : automatic    ? automatic_precision(config, device, of_model, log)
                                     : DType::kFp32;
  if (dtype == DType::kBf16 && device.gpu && !device.has_bf16)
    config.bf16.reject(formatted("the {} has no bf16. Use --dtype fp16", device.name));
  config.bf16.set(dtype == DType::kBf16);
  config.fp16.set(dtype == DType::kFp16);
  return dtype;
}

void check_fp8(const RunConfig& config, const DeviceKind& device, DType dtype, const Model& model,
               Log& log) {
  if (!device.has_fp8) {
    config.fp8.reject(formatted(
        "the {} has no FP8, which needs a GPU of compute capability 8.9 or more. Leave it out, or "
        "give --set zerotrain.fp8=false",
        device.name));
  }
  if (dtype != DType::kBf16) config.fp8.reject("it needs training in bf16. Add --dtype bf16");
  int64_t of_matmuls = 0;
  int64_t in_fp8 = 0;
  for (const auto& block : model) {
    for (const Parameter& parameter : block->parameters()) {
      if (parameter.overwrites_gradient) of_matmuls += parameter.size();
      if (parameter.multiplies_in_fp8) in_fp8 += parameter.size();
    }
  }
  if (in_fp8 == 0)
    config.fp8.reject("no linear module's sizes are multiples of 16 on this rank. Leave it out");
  if (in_fp8 == of_matmuls) return;
  log.note(formatted(
      "--fp8 applies to {}% of the layers' weights. Experts, routers, and linear modules whose "
      "sizes are no multiples of 16 stay in bf16",
      100 * in_fp8 / of_matmuls));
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

// A run that does not accumulate records no dtype, so that it does not constrain a later run that
// does.
void record_accumulation_dtype(RunConfig& config, const ZeroOptions& zero, Log& log) {
  if (!zero.accumulates || !zero.training) return;
  config.grad_accum_dtype.set(zero.sum_dtype());
  if (zero.sum_dtype() == DType::kFp32) return;
  log.note(formatted(
      "the micro-batches' gradients are accumulated in {}, with stochastic rounding to avoid bias",
      name_of(zero.sum_dtype())));
}

}  // namespace zerotrain
