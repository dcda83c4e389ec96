#include "runtime/planner/headroom.h"

#include <numeric>

#include "kernels/head_loss.h"
#include "runtime/planner/generation_bounds.h"

namespace zerotrain {
namespace {

// A GPU's launches, and what each pass adds and sends, count up to this size. Under recomputation a
// pass grows by its tiles instead.
constexpr int64_t kAmpleUntiledTokensOnGpu = 32768;
// Above this size, communication is a small part of a pass's time.
constexpr int64_t kAmplePassTokens = 65536;
// A GPU reads the head's weights and gradient once for each chunk, so large chunks are faster.
constexpr int64_t kAmpleHeadRows = 4096;
// The limit of --seq-len. Below it, sizes in bytes stay far from overflow.
constexpr int64_t kMostPassTokens = int64_t{1} << 24;

Capacity halfway(const Footprint& minimal, const Capacity& capacity) {
  return {std::midpoint(minimal.device_bytes, capacity.device.value_or(INT64_MAX)),
          std::midpoint(minimal.host_bytes, capacity.host.value_or(INT64_MAX))};
}

// Whether each pass communicates, offloads or dequantises something of the model's size.
bool passes_cost(const MemorySettings& settings) {
  const ZeroOptions& zero = settings.zero;
  return settings.tuning.quantize || zero.offloads_weights() ||
         (zero.stage >= 2 && (settings.data_parallel_ranks() > 1 || zero.offloads_optimizer()));
}

class PassSearch {
 public:
  PassSearch(FootprintEstimator& estimator, const MemorySettings& minimal, const Capacity& all,
             const Capacity& default_budget)
      : estimator_(estimator),
        minimal_(minimal),
        all_(all),
        default_budget_(default_budget),
        least_(estimator.minimal_passes(minimal)),
        most_(std::min(estimator.step_tokens(minimal), kMostPassTokens)) {}

  PassBounds run() const {
    if (!least_.fills()) return least_;
    const std::optional<int64_t>& wanted = minimal_.wanted.tokens;
    const std::optional<int64_t>& wanted_tile = minimal_.wanted.tile_tokens;
    const Capacity& budget = wanted ? all_ : default_budget_;
    const int64_t ample_tile = estimator_.ample_tile_tokens(minimal_);
    const int64_t untiled = pass_within(budget, wanted.value_or(ample_tile), std::nullopt);
    if (minimal_.recompute < Recompute::kBlock) return {untiled, untiled};

    const int64_t ample =
        passes_cost(minimal_) ? minimal_.grid.sequence * kAmplePassTokens : ample_tile;
    const int64_t tokens =
        std::max(untiled, pass_within(budget, wanted.value_or(ample), least_.tile_tokens));
    const auto tile_within = [&](const Capacity& capacity, int64_t most) {
      return largest_that_fits(least_.tile_tokens, std::min(most, tokens),
                               [&](int64_t tile) { return fits(capacity, {tokens, tile}); });
    };
    const PassBounds chosen{tokens, wanted_tile ? tile_within(all_, *wanted_tile)
                                                : tile_within(default_budget_, ample_tile)};
    // The buffers that accumulate gradients over tiles may not fit.
    return fits(all_, chosen) ? chosen : PassBounds{untiled, untiled};
  }

  // Grows the passes that `run` chose. This gains less than a large chunk in the head does.
  PassBounds grown_on_a_gpu(PassBounds passes) const {
    if (!least_.fills() || minimal_.wanted.tokens || minimal_.recompute >= Recompute::kBlock)
      return passes;
    const int64_t tokens =
        std::max(passes.tokens,
                 pass_within(default_budget_, minimal_.grid.sequence * kAmpleUntiledTokensOnGpu,
                             std::nullopt));
    return {tokens, tokens};
  }

 private:
  bool fits(const Capacity& capacity, PassBounds passes) const {
    MemorySettings settings = minimal_;
    settings.passes = passes;
    return capacity.holds(estimator_.estimate(settings));
  }

  int64_t pass_within(const Capacity& capacity, int64_t most, std::optional<int64_t> tile) const {
    return largest_that_fits(least_.tokens, std::min(most, most_), [&](int64_t tokens) {
      return fits(capacity, {tokens, tile.value_or(tokens)});
    });
  }

  FootprintEstimator& estimator_;
  const MemorySettings& minimal_;
  const Capacity& all_;
  const Capacity& default_budget_;
  PassBounds least_;
  int64_t most_;
};

// Halves the head's chunk size until it fits, but not below the head's default.
int64_t head_rows_within(FootprintEstimator& estimator, MemorySettings settings,
                         const Capacity& capacity) {
  const int64_t own = head_chunk_rows(estimator.workload().architecture.vocabulary);
  const std::optional<int64_t> wanted = settings.wanted.head_rows;
  for (settings.head_rows = wanted.value_or(kAmpleHeadRows); settings.head_rows > own;
       settings.head_rows /= 2) {
    if (capacity.holds(estimator.estimate(settings))) return settings.head_rows;
  }
  return std::min(own, wanted.value_or(own));
}

// Each group on the host is uploaded for every pass, so beyond the embedding and the head only a
// quarter of the layers may go there.
int frozen_groups_to_offload(FootprintEstimator& estimator, MemorySettings settings,
                             const Capacity& capacity) {
  const auto fits = [&](int groups) {
    settings.zero.frozen_groups_on_host = groups;
    return capacity.holds(estimator.estimate(settings));
  };
  const auto most = static_cast<int>(2 + estimator.workload().architecture.depth() / 4);
  if (!settings.tuning.quantize || settings.zero.offloads_weights() || !fits(most)) return 0;
  int groups = 1;
  while (!fits(groups)) ++groups;
  return groups;
}

// A flag that asks for a size may use all of the memory.
GenerationBounds generation_bounds_within(FootprintEstimator& estimator, MemorySettings settings,
                                          const Capacity& all, const Capacity& default_budget) {
  const GenerationWork& work = estimator.workload().generation.value();
  const Capacity& budget = work.most_sequences || work.most_cache_tokens ? all : default_budget;
  return ample_bounds(
      work,
      PipelinePosition::of(MeshPosition::of(0, settings.ranks(), settings.grid), settings.zero),
      estimator.workload().device.gpu, [&](const GenerationBounds& bounds) {
        settings.generation = bounds;
        return budget.holds(estimator.estimate(settings));
      });
}

}  // namespace

Footprint economize(FootprintEstimator& estimator, MemorySettings& settings,
                    const Capacity& capacity) {
  ZeroOptions& zero = settings.zero;
  Footprint footprint = estimator.estimate(settings);
  if (capacity.holds(footprint)) return footprint;
  if (zero.training && !zero.accumulation_dtype && estimator.accumulates(settings))
    zero.accumulation_dtype = zero.dtype;
  if (!capacity.holds(estimator.estimate(settings)))
    zero.frozen_groups_on_host = frozen_groups_to_offload(estimator, settings, capacity);
  return estimator.estimate(settings);
}

MemorySettings spend_headroom(FootprintEstimator& estimator, MemorySettings minimal,
                              int64_t wanted_live, const Capacity& capacity) {
  const Capacity default_budget = halfway(estimator.estimate(minimal), capacity);
  minimal.passes = PassSearch(estimator, minimal, capacity, default_budget).run();
  if (estimator.workload().generation)
    minimal.generation = generation_bounds_within(estimator, minimal, capacity, default_budget);
  if (estimator.workload().only_generates()) return minimal;
  if (const Workload& workload = estimator.workload();
      minimal.zero.training && workload.own_blocks.empty() &&
      (minimal.wanted.head_rows || (workload.most_tokens_in && workload.device.gpu)))
    minimal.head_rows =
        head_rows_within(estimator, minimal, minimal.wanted.head_rows ? capacity : default_budget);
  if (estimator.workload().device.gpu)
    minimal.passes = PassSearch(estimator, minimal, capacity, default_budget)
                         .grown_on_a_gpu(minimal.passes.value());
  const Footprint taken = estimator.estimate(minimal);
  int64_t headroom = default_budget.device.value() - taken.device_bytes;
  if (const Workload& workload = estimator.workload(); !workload.device.gpu)
    headroom =
        std::min(headroom, (default_budget.host.value() - taken.host_bytes) / workload.local_ranks);
  minimal.zero.live_parameters =
      std::clamp<int64_t>(headroom / size_of(minimal.zero.dtype), 0, wanted_live);
  return minimal;
}

}  // namespace zerotrain
