#include "runtime/config/engine_config.h"

#include <cmath>

#include "runtime/config/flags.h"
#include "runtime/config/memory_config.h"

namespace zerotrain {
namespace {

constexpr const char* kMicroBatch = "train_micro_batch_size_per_gpu";
constexpr const char* kAccumulation = "gradient_accumulation_steps";
constexpr const char* kGlobalBatch = "train_batch_size";
// Three such factors still fit an integer.
constexpr Bounds kBatchFactor{.least = 1, .most = 1 << 20};

[[noreturn]] void reject_global_batch(const Config& config, int64_t total,
                                      std::optional<int64_t> micro,
                                      std::optional<int64_t> accumulation, int64_t ranks) {
  const int64_t unit = micro.value_or(1) * accumulation.value_or(1) * ranks;
  const std::string product =
      formatted("{}{}{}", micro ? formatted("micro-batch {} x ", *micro) : "",
                accumulation ? formatted("accumulation {} x ", *accumulation) : "",
                counted(ranks, "data-parallel rank"));
  if (micro && accumulation) {
    const int64_t per_pass = *micro * ranks;
    const std::string other =
        total % per_pass == 0 ? formatted(", or {} to {}", kAccumulation, total / per_pass) : "";
    config.reject(kGlobalBatch,
                  formatted("{} make {}. Set it to {} or \"auto\"{}", product, unit, unit, other));
  }
  std::vector<std::string> nearest = {std::to_string(round_up(total, unit))};
  if (total > unit) nearest.insert(nearest.begin(), std::to_string(total / unit * unit));
  config.reject(kGlobalBatch, formatted("it must be a multiple of {} ({}). The nearest is {}", unit,
                                        product, alternatives(nearest)));
}

DType read_precision(Config& config, const DeviceKind& device, Log& log) {
  if (const std::optional<DType> wanted = read_dtype(config, flag_key("dtype"))) {
    config.impose("bf16.enabled", *wanted == DType::kBf16, "--dtype", log);
    config.impose("fp16.enabled", *wanted == DType::kFp16, "--dtype", log);
    config.erase(flag_key("dtype"));
  }
  const bool automatic = config.is_auto("bf16.enabled") || config.is_auto("fp16.enabled");
  const bool may_use_bf16 = !config.is_decided("bf16.enabled") && device.has_bf16;
  const bool may_use_fp16 = !config.is_decided("fp16.enabled") && device.gpu;
  const bool bf16 = config.boolean("bf16.enabled", false);
  const bool fp16 = config.boolean("fp16.enabled", false);
  if (bf16 && fp16)
    config.reject("fp16.enabled", "so is bf16.enabled, and only one of them can be");

  DType dtype = DType::kFp32;
  if (bf16 || (!fp16 && automatic && may_use_bf16)) {
    dtype = DType::kBf16;
  } else if (fp16 || (automatic && may_use_fp16)) {
    dtype = DType::kFp16;
  }
  if (dtype == DType::kBf16 && device.gpu && !device.has_bf16) {
    config.reject("bf16.enabled", formatted("the {} has no bf16. Use --dtype fp16", device.name));
  }
  config.set("bf16.enabled", dtype == DType::kBf16);
  config.set("fp16.enabled", dtype == DType::kFp16);
  return dtype;
}

// A ring rounds its sum at each rank that it passes.
DType read_communication_dtype(Config& config, DType dtype, int data_ranks) {
  constexpr int kMostRanksInBf16 = 32;
  const bool too_many = dtype == DType::kBf16 && data_ranks > kMostRanksInBf16;
  const DType chosen =
      read_dtype(config, "communication_data_type").value_or(too_many ? DType::kFp32 : dtype);
  config.set("communication_data_type", name_of(chosen));
  return chosen;
}

ZeroOptions read_zero(Config& config, DType dtype, int data_ranks, int64_t width) {
  const auto bucket = [&](const std::string& name, int64_t if_auto) {
    const std::string key = "zero_optimization." + name;
    return config.integer(key, config.is_auto(key) ? if_auto : ZeroOptions().bucket_size,
                          Bounds::at_least(1));
  };
  ZeroOptions zero{
      .stage = static_cast<int>(config.integer("zero_optimization.stage", 0, {.most = 3})),
      .bucket_size = bucket("reduce_bucket_size", width * width),
      .dtype = dtype,
      .communication_dtype = read_communication_dtype(config, dtype, data_ranks),
      .accumulation_dtype = read_dtype(config, kSumDtype),
      .training = false};
  zero.bucket_size =
      std::min(zero.bucket_size, bucket("allgather_bucket_size", ZeroOptions().bucket_size));
  return zero;
}

Backend read_backend(Config& config) {
  const std::string name =
      config.choice(flag_key("backend"), "auto", {"auto", "nccl", "gloo", "shm"});
  if (name == "nccl") return Backend::kNccl;
  if (name == "gloo") return Backend::kGloo;
  return name == "shm" ? Backend::kSharedMemory : Backend::kAuto;
}

LossScaleOptions read_loss_scale(Config& config) {
  if (const double fixed = config.number("fp16.loss_scale", 0); fixed > 0)
    return {.initial_scale = fixed};
  return {.dynamic = true,
          .initial_scale = std::exp2(config.integer("fp16.initial_scale_power", 16, {.most = 64})),
          .minimum_scale = config.number("fp16.min_loss_scale", 1),
          .window = config.integer("fp16.loss_scale_window", 1000, Bounds::at_least(1)),
          .hysteresis = config.integer("fp16.hysteresis", 2),
          .consecutive_hysteresis = config.boolean("fp16.consecutive_hysteresis", false)};
}

}  // namespace

std::optional<DType> read_dtype(Config& config, const std::string& key) {
  if (!config.is_decided(key)) return std::nullopt;
  const std::optional<DType> dtype = parse_dtype(config.text(key, std::nullopt));
  if (!dtype) config.reject(key, "use bf16, fp16 or fp32");
  return dtype;
}

BatchShape read_batch_shape(Config& config, const GridPosition& grid, Log& log) {
  const bool micro_by_flag = move_flag(config, "micro-batch", kMicroBatch, log);
  const bool accumulation_by_flag = move_flag(config, "grad-accum", kAccumulation, log);
  const std::optional<int64_t> micro = config.optional_integer(kMicroBatch, kBatchFactor);
  const std::optional<int64_t> accumulation = config.optional_integer(kAccumulation, kBatchFactor);
  const std::optional<int64_t> total =
      config.optional_integer(kGlobalBatch, {.least = 1, .most = 1 << 30});

  BatchShape shape{micro.value_or(1), accumulation.value_or(1), grid.data_size};
  if (total && *total != shape.global_batch()) {
    if (!(micro && accumulation) && *total % shape.global_batch() == 0) {
      (micro ? shape.accumulation : shape.micro_batch) = *total / shape.global_batch();
    } else if (micro && accumulation && *total == shape.global_batch() * grid.tensor_size) {
      log.note(formatted(
          "{} {} counts every rank, as DeepSpeed does; a tensor-parallel group shares its "
          "samples, so a step takes {}",
          kGlobalBatch, *total, shape.global_batch()));
    } else if (micro && accumulation && (micro_by_flag || accumulation_by_flag) &&
               !config.is_imposed(kGlobalBatch)) {
      config.impose(kGlobalBatch, shape.global_batch(),
                    micro_by_flag ? "--micro-batch" : "--grad-accum", log);
    } else {
      reject_global_batch(config, *total, micro, accumulation, grid.data_size);
    }
  }
  config.set(kMicroBatch, shape.micro_batch);
  config.set(kAccumulation, shape.accumulation);
  config.set(kGlobalBatch, shape.global_batch());
  return shape;
}

EngineOptions read_engine_options(Config& config, const DeviceKind& device,
                                  const GridPosition& grid, int64_t width, Log& log) {
  EngineOptions options{
      .zero = read_zero(config, read_precision(config, device, log), grid.data_size, width),
      .tensor_size = grid.tensor_size,
      .backend = read_backend(config),
      .fused_kernels = !config.boolean(flag_key("no-fused-kernels"), false)};
  read_weight_placement(config, options.zero, log);
  return options;
}

void read_training_options(Config& config, std::optional<int64_t> total_steps,
                           EngineOptions& options, Log& log) {
  options.optimizer = read_optimizer(config, log);
  options.zero.moments = options.optimizer.moments();
  options.schedule = read_schedule(config, total_steps, log);
  options.max_gradient_norm = config.number("gradient_clipping", 1);
  if (options.zero.dtype == DType::kFp16) options.loss_scale = read_loss_scale(config);
  options.dropout = !config.boolean(flag_key("no-dropout"), false);
}

// A step of one micro-batch has no sum, so its record does not bind a run that has one.
void record_gradient_sums(Config& config, const ZeroOptions& zero, Log& log) {
  if (!zero.accumulates) return;
  config.set(kSumDtype, name_of(zero.sum_dtype()));
  if (zero.sum_dtype() == DType::kFp32) return;
  log.note(formatted(
      "the micro-batches' gradients are summed in {}, rounded up or down at random so that there "
      "is no bias",
      name_of(zero.sum_dtype())));
}

}  // namespace zerotrain
