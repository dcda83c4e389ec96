#include "runtime/planner/headroom.h"

#include <numeric>

#include "kernels/head_loss.h"

namespace zerotrain {
namespace {

// Past these, products get no faster and a pass's traffic is a small part of its time.
constexpr int64_t kAmpleTileTokens = 8192;
constexpr int64_t kAmplePassTokens = 65536;
// A GPU reads the head's weights and its gradient for each chunk.
constexpr int64_t kAmpleHeadRows = 4096;
// A sample's limit; sizes in bytes stay far from overflow below it.
constexpr int64_t kMostPassTokens = int64_t{1} << 24;

Capacity halfway(const Footprint& lean, const Capacity& capacity) {
  return {std::midpoint(lean.device_bytes, capacity.device.value_or(INT64_MAX)),
          std::midpoint(lean.host_bytes, capacity.host.value_or(INT64_MAX))};
}

// At least `least`. The most is tried first, since a pass that holds a whole step needs no sums and
// may fit where a smaller one does not.
int64_t largest(int64_t least, int64_t most, const std::function<bool(int64_t)>& fits) {
  if (most <= least || fits(most)) return std::max(least, most);
  while (most - least > 1) {
    const int64_t middle = std::midpoint(least, most);
    (fits(middle) ? least : most) = middle;
  }
  return least;
}

// Whether each pass sends, copies or expands something of the model's size.
bool passes_cost(const MemorySettings& settings) {
  const ZeroOptions& zero = settings.zero;
  return settings.tuning.quantize || zero.offloads_weights() ||
         (zero.stage >= 2 && (settings.batch.data_ranks > 1 || zero.offloads_optimizer()));
}

class PassSearch {
 public:
  PassSearch(FootprintEstimator& estimator, const MemorySettings& lean, const Capacity& all,
             const Capacity& unasked)
      : estimator_(estimator),
        lean_(lean),
        all_(all),
        unasked_(unasked),
        least_(estimator.least_passes(lean)),
        most_(std::min(estimator.step_tokens(lean), kMostPassTokens)) {}

  PassBounds run() const {
    if (!least_.fills()) return least_;
    const std::optional<int64_t>& wanted = lean_.wanted.tokens;
    const std::optional<int64_t>& wanted_tile = lean_.wanted.tile_tokens;
    const Capacity& room = wanted ? all_ : unasked_;
    const int64_t untiled = pass_within(room, wanted.value_or(kAmpleTileTokens), std::nullopt);
    if (lean_.recompute < Recompute::kBlock) return {untiled, untiled};

    const int64_t ample = passes_cost(lean_) ? kAmplePassTokens : kAmpleTileTokens;
    const int64_t tokens =
        std::max(untiled, pass_within(room, wanted.value_or(ample), least_.tile_tokens));
    const auto tile_within = [&](const Capacity& capacity, int64_t most) {
      return largest(least_.tile_tokens, std::min(most, tokens),
                     [&](int64_t tile) { return fits(capacity, {tokens, tile}); });
    };
    const PassBounds chosen{tokens, wanted_tile ? tile_within(all_, *wanted_tile)
                                                : tile_within(unasked_, kAmpleTileTokens)};
    // The sums over tiles may be what there is no room for.
    return fits(all_, chosen) ? chosen : PassBounds{untiled, untiled};
  }

 private:
  bool fits(const Capacity& capacity, PassBounds passes) const {
    MemorySettings settings = lean_;
    settings.passes = passes;
    return capacity.holds(estimator_.estimate(settings));
  }

  int64_t pass_within(const Capacity& capacity, int64_t most, std::optional<int64_t> tile) const {
    return largest(least_.tokens, std::min(most, most_),
                   [&](int64_t tokens) { return fits(capacity, {tokens, tile.value_or(tokens)}); });
  }

  FootprintEstimator& estimator_;
  const MemorySettings& lean_;
  const Capacity& all_;
  const Capacity& unasked_;
  PassBounds least_;
  int64_t most_;
};

// Halved until they fit, but not below what the head takes by itself.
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

}  // namespace

MemorySettings spend_headroom(FootprintEstimator& estimator, MemorySettings lean,
                              int64_t wanted_live, const Capacity& capacity) {
  const Capacity unasked = halfway(estimator.estimate(lean), capacity);
  lean.passes = PassSearch(estimator, lean, capacity, unasked).run();
  if (const Workload& workload = estimator.workload();
      lean.zero.training && workload.own_blocks.empty() &&
      (lean.wanted.head_rows || (workload.most_tokens_in && workload.device.gpu)))
    lean.head_rows = head_rows_within(estimator, lean, lean.wanted.head_rows ? capacity : unasked);
  const Footprint taken = estimator.estimate(lean);
  int64_t spare = unasked.device.value() - taken.device_bytes;
  if (const Workload& workload = estimator.workload(); !workload.device.gpu)
    spare = std::min(spare, (unasked.host.value() - taken.host_bytes) / workload.local_ranks);
  lean.zero.live_parameters = std::clamp<int64_t>(spare / size_of(lean.zero.dtype), 0, wanted_live);
  return lean;
}

}  // namespace zerotrain
