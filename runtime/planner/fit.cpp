#include "runtime/planner/fit.h"

#include <array>
#include <cmath>

#include "runtime/config/run_config.h"
#include "runtime/planner/headroom.h"

namespace zerotrain {
namespace {

constexpr int64_t kSuggestedLoraRank = 16;

// A step's time, relative to 1 for a full fine-tune with nothing sharded. The value only has to
// rank settings: recomputing a block adds a third to its work, and the device, RAM and disk are
// each slower than the one before.
double relative_time(const MemorySettings& settings) {
  constexpr std::array kOfStage = {0.0, 0.001, 0.02, 0.1};
  constexpr std::array kOfRecompute = {0.0, 0.04, 0.33, 0.45};
  constexpr std::array kOfMemory = {0.0, 0.6, 5.0};
  const auto of = [](const auto& table, auto index) {
    return table.at(static_cast<size_t>(index));
  };
  const ZeroOptions& zero = settings.zero;
  return (settings.tuning.lora ? 0.6 : 1) + (settings.tuning.quantize ? 0.1 : 0) +
         of(kOfStage, zero.stage) + of(kOfRecompute, settings.recompute) +
         of(kOfMemory, zero.optimizer_place.memory) +
         (zero.offloads_weights() ? of(kOfMemory, zero.weights_place.memory) : 0) +
         0.002 * std::log2(zero.shard_size.value_or(1)) +
         0.1 / static_cast<double>(settings.batch.micro_batch);
}

// Unless the config names a dtype, gradients accumulate in fp32 if that fits, and otherwise in the
// compute dtype. Updates `settings`, and returns their footprint.
Footprint fit_accumulation_dtype(FootprintEstimator& estimator, MemorySettings& settings,
                                 const Capacity& capacity) {
  const Footprint footprint = estimator.estimate(settings);
  ZeroOptions& zero = settings.zero;
  if (capacity.holds(footprint) || !zero.training || zero.accumulation_dtype ||
      !estimator.accumulates(settings))
    return footprint;
  zero.accumulation_dtype = zero.dtype;
  return estimator.estimate(settings);
}

template <class Value>
std::vector<Value> from_to(Value first, Value last) {
  std::vector<Value> values;
  for (int value = static_cast<int>(first); value <= static_cast<int>(last); ++value)
    values.push_back(static_cast<Value>(value));
  return values;
}

// Every combination of settings that saves memory and trains the same model, fastest first.
std::vector<MemorySettings> memory_saving_variants(const MemorySettings& current) {
  std::vector<MemorySettings> all = {current};
  const auto vary = [&](const auto& values, const auto& field) {
    for (const MemorySettings& before : std::exchange(all, {})) {
      for (const auto& value : values) field(all.emplace_back(before)) = value;
    }
  };
  std::vector<BatchShape> batches;
  for (int64_t size = current.batch.micro_batch; size > 0; --size) {
    const auto& [micro, accumulation, ranks] = current.batch;
    if (micro % size == 0) batches.push_back({size, accumulation * micro / size, ranks});
  }
  const ZeroOptions& zero = current.zero;
  std::vector<std::optional<int>> shard_sizes = {zero.shard_size};
  for (int size = zero.shard_size.value_or(0) + 1;
       zero.shard_size && size <= current.batch.data_ranks; ++size) {
    if (current.batch.data_ranks % size == 0) shard_sizes.emplace_back(size);
  }
  vary(shard_sizes, [](auto& s) -> auto& { return s.zero.shard_size; });
  vary(from_to(zero.stage, 3), [](auto& s) -> auto& { return s.zero.stage; });
  vary(from_to(zero.optimizer_place.memory, zero.training ? Memory::kDisk : Memory::kDevice),
       [](auto& s) -> auto& { return s.zero.optimizer_place.memory; });
  vary(from_to(zero.weights_place.memory, Memory::kDisk),
       [](auto& s) -> auto& { return s.zero.weights_place.memory; });
  std::erase_if(all, [&](const MemorySettings& s) {
    return s.zero.stage < 3 && s.zero.weights_place.memory != zero.weights_place.memory;
  });
  vary(from_to(current.recompute, zero.training ? Recompute::kBlockFromHost : Recompute::kNone),
       [](auto& s) -> auto& { return s.recompute; });
  vary(batches, [](auto& s) -> auto& { return s.batch; });
  std::ranges::stable_sort(all, {}, relative_time);
  return all;
}

Memory farthest_memory(const MemorySettings& settings) {
  const ZeroOptions& zero = settings.zero;
  return std::max(zero.optimizer_place.memory,
                  zero.offloads_weights() ? zero.weights_place.memory : Memory::kDevice);
}

Suggestion suggestion_for(const MemorySettings& now, const MemorySettings& better,
                          const Footprint& footprint) {
  Suggestion suggestion{.footprint = footprint};
  std::vector<std::string> words;
  const RunConfig& table = declared_settings();
  const auto change = [&](bool differs, const AnySetting& setting, std::string word) {
    if (!differs) return;
    suggestion.changes.push_back(setting);
    if (!word.empty()) words.push_back(std::move(word));
  };
  change(better.tuning.lora && !now.tuning.lora, table.lora_rank.with(kSuggestedLoraRank), "");
  change(better.tuning.quantize != now.tuning.quantize, table.quantize_base.with("nf4"),
         "a 4-bit base");
  const bool in_bf16 = better.zero.moment_dtype != now.zero.moment_dtype;
  change(better.zero.master_dtype != now.zero.master_dtype, table.bf16_masters.with(true),
         in_bf16 ? "" : "16-bit master weights");
  change(in_bf16, table.bf16_moments.with(true), "16-bit optimizer state");
  change(better.zero.has_8bit_moments != now.zero.has_8bit_moments, table.optimizer_bits.with(8),
         "8-bit moments");
  suggestion.same_mathematics = suggestion.changes.empty();
  change(better.zero.stage != now.zero.stage, table.stage.with(better.zero.stage),
         formatted("stage {}", better.zero.stage));
  const int shards = better.zero.shard_size.value_or(0);
  change(better.zero.shard_size != now.zero.shard_size, table.shard_size.with(shards),
         formatted("groups of {} ranks", shards));
  for (const auto& [place, setting, what] :
       {std::tuple(&ZeroOptions::optimizer_place, &table.optimizer_device, "optimizer"),
        {&ZeroOptions::weights_place, &table.weights_device, "weights"}}) {
    const Memory memory = (better.zero.*place).memory;
    change(memory != (now.zero.*place).memory, setting->with(memory),
           formatted("the {} offloaded to {}", what, memory == Memory::kHost ? "RAM" : "disk"));
  }
  const Recompute level = std::min(better.recompute, Recompute::kBlock);
  change(level > now.recompute, table.recompute_level.with(level),
         level == Recompute::kBlock ? "recomputation" : "elementwise recomputation");
  change(better.recompute == Recompute::kBlockFromHost && now.recompute != better.recompute,
         table.cpu_checkpointing.with(true), "block inputs in RAM");
  const bool smaller = better.batch.micro_batch != now.batch.micro_batch;
  change(smaller, table.micro_batch.with(better.batch.micro_batch),
         formatted("micro-batches of {}", better.batch.micro_batch));
  change(smaller && now.zero.training, table.grad_accum.with(better.batch.accumulation), "");

  const char* kind = !now.zero.training             ? "inference"
                     : better.tuning.lora           ? "LoRA"
                     : better.tuning.freeze.empty() ? "a full fine-tune"
                                                    : "the same fine-tune";
  suggestion.summary = words.empty() ? kind : formatted("{} with {}", kind, join(words));
  return suggestion;
}

// The ways to keep the optimizer's state in fewer bits, with the most precise first.
std::vector<MemorySettings> with_coarser_state(MemorySettings settings) {
  ZeroOptions& zero = settings.zero;
  std::vector<MemorySettings> all;
  if (zero.dtype == DType::kBf16) {
    zero.master_dtype = DType::kBf16;
    zero.accumulation_dtype = zero.accumulation_dtype.value_or(DType::kBf16);
    all.push_back(settings);
    if (!zero.has_8bit_moments) all.back().zero.moment_dtype = DType::kBf16;
  }
  if (zero.moments > 0 && zero.moment_dtype == DType::kFp32 &&
      !std::exchange(zero.has_8bit_moments, true))
    all.push_back(settings);
  return all;
}

// Suggests the fastest settings of each kind. First come those that train the same tensors: on the
// device alone, with coarser optimizer state if that is needed; with offload to RAM; or else with
// offload to disk. Then come LoRA, and LoRA on a 4-bit base.
std::vector<Suggestion> suggestions_within(FootprintEstimator& estimator,
                                           const MemorySettings& current, const Capacity& capacity,
                                           const Capacity& limit) {
  std::map<std::pair<bool, double>, Suggestion> found;
  const auto add_fastest = [&](const MemorySettings& start, std::optional<Memory> farthest) {
    for (MemorySettings& settings : memory_saving_variants(start)) {
      if (farthest && farthest_memory(settings) != farthest) continue;
      const Footprint footprint = fit_accumulation_dtype(estimator, settings, capacity);
      if (!limit.holds(footprint)) continue;
      const bool trains_less = settings.tuning.lora && !current.tuning.lora;
      found.emplace(std::pair(trains_less, relative_time(settings)),
                    suggestion_for(current, settings, footprint));
      return true;
    }
    return false;
  };
  const bool on_device = add_fastest(current, Memory::kDevice);
  if (!add_fastest(current, Memory::kHost) && !on_device) add_fastest(current, Memory::kDisk);
  const ZeroOptions& zero = current.zero;
  if (!on_device && zero.training && !current.tuning.lora) {
    for (const MemorySettings& coarse : with_coarser_state(current)) {
      if (add_fastest(coarse, Memory::kDevice)) break;
    }
  }
  MemorySettings adapted = current;
  const bool pretrained = estimator.workload().pretrained;
  if (pretrained && zero.training && !current.tuning.freezes_some()) {
    adapted.tuning.lora = {kSuggestedLoraRank};
    add_fastest(adapted, std::nullopt);
  }
  if ((adapted.tuning.lora || (pretrained && !zero.training)) &&
      !std::exchange(adapted.tuning.quantize, true))
    add_fastest(adapted, std::nullopt);

  std::vector<Suggestion> suggestions;
  suggestions.reserve(found.size());
  for (auto& [order, suggestion] : found) suggestions.push_back(std::move(suggestion));
  return suggestions;
}

// A plan is an estimate, so suggestions leave 5% of the device's memory free, unless then none of
// them would train the same model.
std::vector<Suggestion> find_suggestions(FootprintEstimator& estimator,
                                         const MemorySettings& current, const Capacity& capacity) {
  Capacity with_margin = capacity;
  if (with_margin.device) *with_margin.device -= *with_margin.device / 20;
  std::vector<Suggestion> found = suggestions_within(estimator, current, capacity, with_margin);
  return std::ranges::any_of(found, &Suggestion::same_mathematics)
             ? found
             : suggestions_within(estimator, current, capacity, capacity);
}

// Says what the ZeRO stage leaves unsharded, if that is a large part of the footprint.
std::string what_stays_unsharded(const MemorySettings& settings, const Footprint& footprint) {
  const int stage = settings.zero.stage;
  if (settings.batch.data_ranks == 1 || stage == 3) return "";
  std::vector<std::string> parts;
  int64_t bytes = 0;
  for (const auto& [category, sharded_from] :
       {std::pair(Category::kWeights, 3), {Category::kGradients, 2}, {Category::kOptimizer, 1}}) {
    const int64_t held = footprint.rank.of(Memory::kDevice, category);
    if (stage >= sharded_from || held == 0) continue;
    parts.push_back(formatted("{} of {}", human_bytes(held), name_of(category)));
    bytes += held;
  }
  if (bytes < footprint.device_bytes / 8) return "";
  return formatted(
      " Stage {} keeps all {} on every rank, however many there are; only stage 3 shards "
      "everything.",
      stage, join(parts, " and "));
}

std::string reason_for(const MemorySettings& settings, const Footprint& footprint,
                       const Capacity& capacity) {
  const std::string shortage =
      footprint.device_bytes > capacity.device.value_or(INT64_MAX)
          ? formatted("each rank needs {} of its device and has {}",
                      human_bytes(footprint.device_bytes), human_bytes(*capacity.device))
          : formatted("the ranks of a host need {} of RAM and have {}",
                      human_bytes(footprint.host_bytes), human_bytes(*capacity.host));
  const std::string offloaded =
      footprint.rank.of(Memory::kHost) > 0
          ? formatted("; and in RAM {}", footprint.rank.summary(Memory::kHost))
          : "";
  return formatted("{}. A rank holds {}{}.{}", shortage, footprint.rank.summary(Memory::kDevice),
                   offloaded, what_stays_unsharded(settings, footprint));
}

}  // namespace

std::string Suggestion::flags() const {
  std::vector<std::string> words;
  for (const AnySetting& change : changes)
    std::ranges::copy(change.as_arguments(), std::back_inserter(words));
  return join(words, " ");
}

std::string Suggestion::describe() const {
  return formatted("{}: {} a rank, and {} of RAM{}", summary, human_bytes(footprint.device_bytes),
                   human_bytes(footprint.host_bytes),
                   footprint.disk_bytes > 0
                       ? formatted(" and {} of disk", human_bytes(footprint.disk_bytes))
                       : "");
}

const Suggestion* Verdict::fastest_equivalent() const {
  const auto found = std::ranges::find(suggestions, true, &Suggestion::same_mathematics);
  return found == suggestions.end() ? nullptr : &*found;
}

Verdict judge(FootprintEstimator& estimator, MemorySettings settings, const Capacity& capacity) {
  const int64_t wanted_live = std::exchange(settings.zero.live_parameters, 0);
  MemorySettings given = settings;
  const Footprint minimal = fit_accumulation_dtype(estimator, settings, capacity);
  const bool fits = capacity.holds(minimal);
  if (fits) settings = spend_headroom(estimator, settings, wanted_live, capacity);
  Verdict verdict{.fits = fits,
                  .live_parameters = settings.zero.live_parameters,
                  .accumulation_dtype = settings.zero.accumulation_dtype,
                  .passes = settings.passes.value_or(estimator.minimal_passes(settings)),
                  .head_rows = estimator.head_rows_of(settings),
                  .step_tokens = estimator.step_tokens(settings),
                  .accumulates = estimator.accumulates(settings),
                  .footprint = estimator.estimate(settings)};
  if (fits) return verdict;
  verdict.reason = reason_for(settings, minimal, capacity);
  verdict.suggestions = find_suggestions(estimator, given, capacity);
  given.precise_accumulation = false;
  verdict.lacks_only_accumulation_memory =
      verdict.fastest_equivalent() != nullptr && capacity.holds(estimator.estimate(given));
  return verdict;
}

std::string explain(const Verdict& verdict) {
  std::string text = "this run will not fit: " + verdict.reason;
  text += verdict.suggestions.empty() ? "\nNo placement fits. Use more GPUs or hosts, tensor "
                                        "parallelism, or a shorter --seq-len or prompt."
                                      : "\nThese fit:";
  for (const Suggestion& suggestion : verdict.suggestions)
    text += formatted("\n  {}\n      {}", suggestion.describe(), suggestion.flags());
  if (verdict.lacks_only_accumulation_memory)
    text +=
        "\nThe run lacks only the memory to accumulate gradients without bias, so train switches "
        "to the first of these that trains the same model.";
  return text;
}

}  // namespace zerotrain
