#include "runtime/planner/fit.h"

#include "runtime/planner/headroom.h"
#include "runtime/planner/step_time.h"

namespace zerotrain {
namespace {

// A layout is called faster only if it takes at most this share of the time.
constexpr double kWorthwhileShare = 0.95;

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
// device alone, with coarser optimizer state if that is needed; with offload to RAM, unless that is
// no faster; or else with offload to disk. Then come LoRA, and LoRA on a 4-bit base.
std::vector<Suggestion> suggestions_within(FootprintEstimator& estimator,
                                           const MemorySettings& current, SearchLimits limits) {
  std::vector<Suggestion> found;
  const auto add_fastest = [&](const MemorySettings& start, std::optional<Memory> farthest) {
    limits.farthest = farthest;
    std::optional<Candidate> fastest = fastest_layout(estimator, start, limits);
    if (fastest) found.emplace_back(current, std::move(*fastest));
    return fastest.has_value();
  };
  const bool on_device = add_fastest(current, Memory::kDevice);
  if (on_device) limits.seconds = kWorthwhileShare * found.back().seconds;
  if (!add_fastest(current, Memory::kHost) && !on_device) add_fastest(current, Memory::kDisk);
  limits.seconds = SearchLimits().seconds;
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

  std::ranges::stable_sort(found, {}, [&](const Suggestion& suggestion) {
    return std::pair(suggestion.settings.tuning.lora && !current.tuning.lora, suggestion.seconds);
  });
  return found;
}

// A plan is an estimate, so suggestions leave 5% of the device's memory free.
SearchLimits limits_within(const Capacity& capacity) {
  SearchLimits limits{capacity, capacity};
  if (capacity.device) limits.with_margin.device = *capacity.device - *capacity.device / 20;
  return limits;
}

// The margin is given up if no suggestion would otherwise train the same model.
std::vector<Suggestion> find_suggestions(FootprintEstimator& estimator,
                                         const MemorySettings& current, SearchLimits limits) {
  std::vector<Suggestion> found = suggestions_within(estimator, current, limits);
  if (std::ranges::any_of(found, &Suggestion::same_mathematics)) return found;
  limits.with_margin = limits.capacity;
  return suggestions_within(estimator, current, limits);
}

// Says what the ZeRO stage leaves unsharded, if that is a large part of the footprint.
std::string what_stays_unsharded(const MemorySettings& settings, const Footprint& footprint) {
  const int stage = settings.zero.stage;
  if (settings.data_parallel_ranks() == 1 || stage == 3) return "";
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

const Suggestion* Verdict::fastest_equivalent() const {
  const auto found = std::ranges::find(suggestions, true, &Suggestion::same_mathematics);
  return found == suggestions.end() ? nullptr : &*found;
}

Verdict judge(FootprintEstimator& estimator, MemorySettings settings, const Capacity& capacity,
              Seek seek) {
  const int64_t wanted_live = std::exchange(settings.zero.live_parameters, 0);
  const MemorySettings given = settings;
  const Footprint minimal = economize(estimator, settings, capacity);
  const bool fits = capacity.holds(minimal);
  if (fits) settings = spend_headroom(estimator, settings, wanted_live, capacity);
  settings.passes = settings.passes.value_or(estimator.minimal_passes(settings));
  Verdict verdict{.fits = fits,
                  .settings = settings,
                  .head_rows = estimator.head_rows_of(settings),
                  .step_tokens = estimator.step_tokens(settings),
                  .accumulates = estimator.accumulates(settings),
                  .footprint = estimator.estimate(settings)};
  SearchLimits limits = limits_within(capacity);
  if (fits) {
    if (seek == Seek::kNothing || !estimator.workload().most_tokens_in) return verdict;
    limits.seconds =
        kWorthwhileShare * step_seconds(estimator, settings, estimator.workload().hardware);
    if (std::optional<Candidate> faster = fastest_layout(estimator, given, limits))
      verdict.suggestions.emplace_back(given, std::move(*faster));
    return verdict;
  }
  verdict.reason = reason_for(settings, minimal, capacity);
  MemorySettings imprecise = given;
  imprecise.precise_accumulation = false;
  const bool lacks_little = capacity.holds(estimator.estimate(imprecise));
  limits.keeps_grid = lacks_little && seek != Seek::kFastest;
  verdict.suggestions = find_suggestions(estimator, given, limits);
  verdict.lacks_only_accumulation_memory = lacks_little && verdict.fastest_equivalent() != nullptr;
  return verdict;
}

std::string explain(const Verdict& verdict) {
  std::string text = "this run will not fit: " + verdict.reason;
  text += verdict.suggestions.empty() ? "\nNo placement fits. Use more GPUs or hosts, "
                                        "or shorter samples (--seq-len, --max-new-tokens)."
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
