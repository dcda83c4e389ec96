// The ZeRO stage, offload and activation recomputation.

#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

Place decide_place(Memory memory, RunConfig::Switch& pinned, const RunConfig::Text& folder,
                   const RunConfig& config) {
  if (memory == Memory::kDevice) return {};
  Place place{memory, pinned.decide()};
  if (memory == Memory::kHost) return place;
  place.folder = folder.given() && !folder.is_auto() ? *folder : config.output.value_or(".");
  if (place.folder.empty()) folder.reject("it must name a folder");
  return place;
}

DType state_dtype(const RunConfig::Switch& in_bf16, DType training) {
  if (!*in_bf16) return DType::kFp32;
  if (training != DType::kBf16)
    in_bf16.reject("it needs training in bf16. Add --dtype bf16, or remove it");
  return DType::kBf16;
}

bool has_8bit_moments(const RunConfig& config, const OptimizerOptions& optimizer, Log& log) {
  const std::string type = *config.optimizer_type;
  const int64_t bits = config.optimizer_bits.value_or(type.ends_with("8bit") ? 8 : 32);
  if (bits != 8 && bits != 32)
    config.optimizer_bits.reject("it must be 8 or 32. For 16 bits, set bf16.bf16_optimizer_states");
  if (*config.bf16_moments && (bits == 8 || config.optimizer_bits.given())) {
    config.bf16_moments.reject(
        formatted("the moments are to be in {} bits. Remove it, or give --set "
                  "bf16.bf16_optimizer_states=false",
                  bits));
  }
  if (bits == 32 && type.ends_with("8bit"))
    log.note(formatted("with --optimizer-bits 32, {} is plain AdamW", type));
  if (bits == 8 && optimizer.moments() == 0)
    config.optimizer_bits.reject("SGD without momentum has no moments. Leave it out");
  return bits == 8;
}

// A ring reduction rounds its sum at every rank, so many ranks need more precision than bf16.
DType decide_communication_dtype(RunConfig& config, DType dtype, int data_ranks) {
  constexpr int kMostRanksInBf16 = 32;
  const bool too_many = dtype == DType::kBf16 && data_ranks > kMostRanksInBf16;
  const DType chosen = config.communication_dtype.value_or(too_many ? DType::kFp32 : dtype);
  config.communication_dtype.set(chosen);
  return chosen;
}

// The result is empty for sharding across all ranks, which DeepSpeed writes as -1.
std::optional<int> decide_shard_size(const RunConfig& config, int data_ranks) {
  const int64_t size = config.shard_size.value_or(0);
  if (size < 1 || size >= data_ranks) return std::nullopt;
  if (data_ranks % size != 0) {
    int64_t larger = size;
    while (data_ranks % larger != 0) ++larger;
    config.shard_size.reject(formatted("it must divide the {}. Try {}",
                                       counted(data_ranks, "data-parallel rank"), larger));
  }
  return size;
}

}  // namespace

ZeroOptions decide_zero(RunConfig& config, DType dtype, const MeshPosition& position,
                        int64_t hidden_size, const std::optional<OptimizerOptions>& optimizer,
                        Log& log) {
  if (config.reduce_bucket.is_auto()) config.reduce_bucket.set(hidden_size * hidden_size);
  ZeroOptions zero{
      .stage = static_cast<int>(config.stage.decide()),
      .bucket_size = std::min(config.reduce_bucket.decide(), config.gather_bucket.decide()),
      .dtype = dtype,
      .communication_dtype = decide_communication_dtype(config, dtype, position.data.size),
      .accumulation_dtype = config.grad_accum_dtype.if_given(),
      .training = optimizer.has_value(),
      .shard_size = decide_shard_size(config, position.data.size)};
  if (zero.shard_size != zero.shard_size_in_effect())
    log.note("--shard-size has no effect at stage 0, which shards nothing");
  zero.weights_place =
      decide_place(*config.weights_device, config.weights_pinned, config.weights_folder, config);
  if (zero.weights_place.memory != Memory::kDevice && zero.stage != 3)
    log.note(formatted("offload_param has no effect at stage {}; it needs stage 3", zero.stage));
  if (!optimizer) return zero;

  zero.moments = optimizer->moments();
  zero.optimizer_place = decide_place(*config.optimizer_device, config.optimizer_pinned,
                                      config.optimizer_folder, config);
  zero.master_dtype = state_dtype(config.bf16_masters, dtype);
  zero.has_8bit_moments = has_8bit_moments(config, *optimizer, log);
  zero.moment_dtype = state_dtype(config.bf16_moments, dtype);
  if (zero.master_dtype != DType::kFp32 && !zero.accumulation_dtype)
    zero.accumulation_dtype = zero.master_dtype;
  // Stage 3 is chosen to save memory, so nothing stays gathered unless the config says so.
  if (!config.live_parameters.is_absent())
    zero.live_parameters = config.live_parameters.decide(1'000'000'000);
  return zero;
}

Recompute decide_recompute(RunConfig& config, Log& log) {
  // A flag overrides the config file. Of the two flags the level wins, so that a suggestion of
  // `plan` can be added to any command.
  if (config.recompute.given() && config.recompute_level.is_imposed()) {
    if (config.recompute.is_imposed() && *config.recompute &&
        config.recompute_level.value_or(Recompute::kBlock) != Recompute::kBlock)
      log.note("--recompute-level overrides --recompute");
    if (config.recompute_level.given()) config.recompute.reset();
  } else if (config.recompute.given() && config.recompute.is_imposed()) {
    config.recompute_level.reset();
  }
  const Recompute level =
      config.recompute_level.value_or(*config.recompute ? Recompute::kBlock : Recompute::kNone);
  if (*config.recompute && level != Recompute::kBlock)
    config.recompute_level.reject("--recompute asks for block. Give only one of them");
  if (!*config.cpu_checkpointing) return level;
  if (level != Recompute::kBlock) log.note("cpu_checkpointing turns on --recompute");
  return Recompute::kBlockFromHost;
}

}  // namespace zerotrain
