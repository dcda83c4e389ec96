#include "runtime/config/memory_config.h"

#include "runtime/config/flags.h"

namespace zerotrain {
namespace {

Place read_place(Config& config, const std::string& section) {
  if (!config.is_decided(section + ".device")) return {};
  const std::string device = config.choice(section + ".device", "none", {"none", "cpu", "nvme"});
  if (device == "none") return {};
  Place place{Memory::kHost, config.boolean(section + ".pin_memory", true)};
  if (device == "cpu") return place;
  place.memory = Memory::kDisk;
  const std::string path = section + ".nvme_path";
  place.folder = config.is_decided(path) ? config.text(path, std::nullopt)
                                         : config.optional_text(flag_key("output")).value_or(".");
  if (place.folder.empty()) config.reject(path, "it must name a folder");
  return place;
}

DType read_state_dtype(Config& config, const std::string& key, DType training) {
  if (!config.is_decided(key) || !config.boolean(key, false)) return DType::kFp32;
  if (training != DType::kBf16)
    config.reject(key, "it needs training in bf16. Add --dtype bf16, or remove it");
  return DType::kBf16;
}

Recompute read_recompute(Config& config, Log& log) {
  const std::string key = flag_key("recompute-level");
  const bool whole_blocks = config.boolean(flag_key("recompute"), false);
  const std::string level = config.is_decided(key)
                                ? config.choice(key, "none", {"none", "elementwise", "block"})
                            : whole_blocks ? "block"
                                           : "none";
  if (whole_blocks && level != "block")
    config.reject(key, "--recompute asks for block. Give only one of them");
  if (config.is_decided(kCpuCheckpointing) && config.boolean(kCpuCheckpointing, false)) {
    if (level != "block") log.note("cpu_checkpointing turns on --recompute");
    return Recompute::kBlockFromHost;
  }
  if (level == "none") return Recompute::kNone;
  return level == "block" ? Recompute::kBlock : Recompute::kElementwise;
}

}  // namespace

const char* offload_device_name(Memory memory) {
  if (memory == Memory::kDevice) return "none";
  return memory == Memory::kHost ? "cpu" : "nvme";
}

void read_weight_placement(Config& config, ZeroOptions& zero, Log& log) {
  zero.weights_place = read_place(config, kOffloadParam);
  if (zero.weights_place.memory != Memory::kDevice && zero.stage != 3)
    log.note(formatted("offload_param has no effect at stage {}; it needs stage 3", zero.stage));
}

void read_training_placement(Config& config, EngineOptions& options, Log& log) {
  ZeroOptions& zero = options.zero;
  zero.training = true;
  zero.optimizer_place = read_place(config, kOffloadOptimizer);
  zero.master_dtype = read_state_dtype(config, "bf16.bf16_master_weights_and_grads", zero.dtype);
  if (zero.master_dtype != DType::kFp32 && !zero.accumulation_dtype)
    zero.accumulation_dtype = zero.master_dtype;
  zero.moment_dtype = read_state_dtype(config, "bf16.bf16_optimizer_states", zero.dtype);
  // Stage 3 is chosen to save memory, so nothing stays gathered unless the config says so.
  if (const std::string key = "zero_optimization.stage3_max_live_parameters";
      !config.value(key).is_null())
    zero.live_parameters = config.integer(key, 1'000'000'000);
  options.recompute = read_recompute(config, log);
  options.copy_handicap = {
      static_cast<double>(read_size_flag(config, "throttle-copies").value_or(0)),
      config.is_decided(flag_key("blocking-copies")) &&
          config.boolean(flag_key("blocking-copies"), false)};
}

}  // namespace zerotrain
