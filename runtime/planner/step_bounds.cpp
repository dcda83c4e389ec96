#include "runtime/planner/step_bounds.h"

#include <set>

#include "runtime/planner/price_list.h"
#include "runtime/planner/step.h"

namespace zerotrain {
namespace {

// The blocks' time in tiles of ample size.
double least_block_seconds(FootprintEstimator& estimator, MemorySettings settings) {
  const Workload& workload = estimator.workload();
  const int64_t ample = 4 * estimator.ample_tile_tokens(settings);
  settings.head_rows = ample;
  const StepShape step(settings, {ample, ample}, workload.typical.sample);
  const PlannedBatch tile = estimator.planned_batch(settings, step.tile_tokens());
  const PriceList prices(workload.hardware, workload, settings);
  double seconds = 0;
  bool has_backward = false;
  for (const auto& block : estimator.model_for(settings)) {
    has_backward |=
        settings.zero.training && std::ranges::any_of(block->parameters(), &Parameter::trainable);
    const BlockSeconds own = prices.of_block(cost_of(*block, tile), step.tile_tokens());
    seconds += own.forward + (has_backward ? own.backward : 0);
  }
  return seconds * static_cast<double>(step.passes);
}

// For each trained element.
int64_t optimizer_bytes(const ZeroOptions& zero) {
  return zero.moments * (zero.has_8bit_moments ? 1 : size_of(zero.moment_dtype)) +
         (zero.master_dtype == zero.dtype ? 0 : size_of(zero.master_dtype));
}

StateRanks ranks_holding(const MemorySettings& settings, bool experts) {
  return MeshPosition::of(0, settings.ranks(), settings.grid)
      .state(settings.zero.shard_size_in_effect(), experts);
}

}  // namespace

StepBounds::StepBounds(FootprintEstimator& estimator, const MemorySettings& computation)
    : workload_(estimator.workload()) {
  std::set<std::string_view> seen;  // a tied weight is in two blocks
  for (const auto& block : estimator.model_for(computation)) {
    for (const Parameter& weight : block->parameters()) {
      if (!seen.insert(weight.name).second) continue;
      Weights& kind = weights_.at(weight.expert_parallel ? 1 : 0);
      kind.bytes +=
          weight.quantized ? weight.size() / 2 : weight.size() * size_of(computation.zero.dtype);
      if (weight.trainable && computation.zero.training) kind.trained += weight.size();
    }
  }
  if (!workload_.own_blocks.empty()) return;
  block_seconds_ = least_block_seconds(estimator, computation);
  activation_bytes_ = estimator.least_activation_bytes(computation);
}

// At best each stream's work overlaps all of the others', and a step has one pass.
double StepBounds::seconds(const MemorySettings& settings) const {
  const ZeroOptions& zero = settings.zero;
  const PriceList prices(workload_.hardware, workload_, settings);
  double gathering = 0;
  double reducing = 0;
  double updating = 0;
  double uploading = 0;
  for (const bool experts : {false, true}) {
    const auto [bytes, trained] = weights_.at(experts ? 1 : 0);
    const StateRanks ranks = ranks_holding(settings, experts);
    const int64_t parts = zero.stage >= 1 ? ranks.shard_size : 1;
    const int64_t gradients = trained * size_of(zero.communication_dtype);
    // A few blocks may still be gathered when backward needs them.
    const int64_t fetched = zero.training ? bytes * 3 / 2 : bytes;
    if (zero.stage >= 1) {
      gathering +=
          prices.of_ring(ranks.shards(), zero.stage == 3 ? fetched : trained * size_of(zero.dtype));
    }
    reducing += prices.of_ring(ranks.shards(), gradients, zero.stage >= 1 ? 1 : 2) +
                prices.of_ring(ranks.replicas(), gradients / parts, 2);
    const int64_t updated = trained / parts * 2 * (optimizer_bytes(zero) + size_of(zero.dtype));
    updating += zero.offloads_optimizer()
                    ? prices.of_host_work(updated, zero.optimizer_place.memory)
                    : prices.of_kernel(updated);
    if (zero.offloads_weights())
      uploading += prices.of_copy(fetched / parts, zero.weights_place.memory);
  }
  if (!workload_.device.gpu) return block_seconds_ + gathering + reducing + updating;
  const double computing = block_seconds_ + pricing::kCollectiveGpuShare * (gathering + reducing);
  // The reductions cannot start before forward has gathered its half.
  const double sending = std::max({gathering, reducing + gathering / 2, uploading});
  return zero.offloads_optimizer() ? std::max({computing, sending, updating + reducing})
                                   : std::max(computing, sending) + updating;
}

int64_t StepBounds::device_bytes(const MemorySettings& settings) const {
  const ZeroOptions& zero = settings.zero;
  int64_t total = activation_bytes_;
  for (const bool experts : {false, true}) {
    const auto [bytes, trained] = weights_.at(experts ? 1 : 0);
    const auto parts_from = [&](int stage) {
      return zero.stage >= stage ? ranks_holding(settings, experts).shard_size : 1;
    };
    // A quarter of a 4-bit base, and its two tables, can stay on the host.
    if (!zero.offloads_weights())
      total += bytes / (settings.tuning.quantize ? 2 : 1) / parts_from(3);
    if (zero.offloads_optimizer()) continue;
    total += trained * size_of(zero.dtype) / parts_from(2) +
             trained * optimizer_bytes(zero) / parts_from(1);
  }
  return total;
}

}  // namespace zerotrain
