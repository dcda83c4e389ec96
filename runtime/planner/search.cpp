#include "runtime/planner/search.h"

#include <array>
#include <set>

#include "runtime/planner/headroom.h"
#include "runtime/planner/step_bounds.h"
#include "runtime/planner/step_time.h"

namespace zerotrain {
namespace {

// Each change to the user's settings must gain this share of the time.
constexpr double kGainOfAChange = 0.01;
// Sequence parallelism is for samples that leave each rank at least this many tokens.
constexpr int64_t kFewestSplitTokens = 1024;
// Larger groups are not tried, since the all-to-alls between many hosts are slow.
constexpr int kLargestGroup = 32;

template <class Value>
std::vector<Value> from_to(Value first, Value last) {
  std::vector<Value> values;
  for (int value = static_cast<int>(first); value <= static_cast<int>(last); ++value)
    values.push_back(static_cast<Value>(value));
  return values;
}

Memory farthest_memory(const ZeroOptions& zero) {
  return std::max(zero.offloads_optimizer() ? zero.optimizer_place.memory : Memory::kDevice,
                  zero.offloads_weights() ? zero.weights_place.memory : Memory::kDevice);
}

// The factor by which a candidate's time is taken to be longer, for its changes.
double penalty_of(const MemorySettings& a, const MemorySettings& b) {
  const std::array differences = {a.grid.tensor != b.grid.tensor,
                                  a.grid.sequence != b.grid.sequence,
                                  a.grid.experts != b.grid.experts,
                                  a.zero.stage != b.zero.stage,
                                  a.zero.shard_size != b.zero.shard_size,
                                  a.zero.optimizer_place.memory != b.zero.optimizer_place.memory,
                                  a.zero.weights_place.memory != b.zero.weights_place.memory,
                                  a.recompute != b.recompute};
  return 1 + kGainOfAChange * static_cast<double>(std::ranges::count(differences, true));
}

class LayoutSearch {
 public:
  LayoutSearch(FootprintEstimator& estimator, const MemorySettings& start,
               const SearchLimits& limits)
      : estimator_(estimator), workload_(estimator.workload()), start_(start), limits_(limits) {}

  // Layouts are tried in the order of a lower bound on their time, so most are never laid out.
  std::optional<Candidate> run() const {
    std::multimap<double, MemorySettings> by_bound;
    for (const MemorySettings& computation : computations()) {
      const StepBounds bounds(estimator_, computation);
      for (MemorySettings& settings : placements_of(computation)) {
        if (bounds.device_bytes(settings) > limits_.with_margin.device.value_or(INT64_MAX))
          continue;
        const double bound = bounds.seconds(settings) * penalty_of(start_, settings);
        if (bound < limits_.seconds) by_bound.emplace(bound, std::move(settings));
      }
    }
    std::optional<Candidate> best;
    double best_score = limits_.seconds;
    for (const auto& [bound, settings] : by_bound) {
      if (bound >= best_score) break;
      const double penalty = penalty_of(start_, settings);
      std::optional<Candidate> candidate = tried(settings, best_score / penalty);
      if (!candidate) continue;
      best_score = candidate->seconds * penalty;
      best = std::move(candidate);
    }
    return best;
  }

 private:
  std::vector<Grid> grids() const {
    std::vector<Grid> all = {start_.grid};
    if (limits_.keeps_grid || !start_.zero.training || !workload_.most_tokens_in) return all;
    const int64_t most_parts = workload_.most_tokens_in(1) / kFewestSplitTokens;
    const bool has_experts = workload_.architecture.expert_tensors().has_value();
    for (const int tensor : group_sizes(workload_.local_ranks)) {
      if (start_.ranks() % tensor != 0) continue;
      const int data = start_.ranks() / tensor;
      for (const int sequence : group_sizes(
               data, std::clamp<int64_t>(most_parts, 1, std::max(kLargestGroup / tensor, 1)))) {
        for (const int experts : group_sizes(data, has_experts ? kLargestGroup : 1)) {
          if (const Grid grid{tensor, sequence, experts}; grid != start_.grid) all.push_back(grid);
        }
      }
    }
    return all;
  }

  // The grids that the model and the batch can take, each with every level of recomputation.
  std::vector<MemorySettings> computations() const {
    const int64_t samples = start_.batch.global_batch();
    std::vector<MemorySettings> all;
    for (const Grid grid : grids()) {
      const int64_t ranks = start_.ranks() / (grid.tensor * grid.sequence);
      if (samples % ranks != 0) continue;
      MemorySettings settings = start_;
      settings.grid = grid;
      settings.batch = {1, samples / ranks, ranks};
      try {
        estimator_.model_for(settings);
      } catch (const InputError&) {
        continue;
      }
      for (const Recompute level :
           from_to(Recompute::kNone,
                   start_.zero.training ? Recompute::kBlockFromHost : Recompute::kNone))
        all.emplace_back(settings).recompute = level;
    }
    return all;
  }

  // Sharding within a host keeps the weights' all-gathers off the network.
  std::set<std::optional<int>> shard_sizes(const MemorySettings& settings) const {
    const int data = settings.data_parallel_ranks();
    std::set<std::optional<int>> sizes = {std::nullopt};
    for (const int size : group_sizes(data, data - 1)) {
      if (size * settings.grid.tensor == workload_.local_ranks ||
          size >= start_.zero.shard_size.value_or(data))
        sizes.insert(size);
    }
    return sizes;
  }

  std::vector<MemorySettings> placements_of(const MemorySettings& computation) const {
    std::vector<MemorySettings> all = {computation};
    const auto vary = [&](const auto& values, const auto& field) {
      for (const MemorySettings& before : std::exchange(all, {})) {
        for (const auto& value : values) all.emplace_back(before).zero.*field = value;
      }
    };
    const auto places = [](const Place& place, Memory last) {
      std::vector<Place> each;
      for (const Memory memory : from_to(Memory::kDevice, last))
        each.emplace_back(place).memory = memory;
      return each;
    };
    const ZeroOptions& given = start_.zero;
    vary(places(given.optimizer_place, given.training ? Memory::kDisk : Memory::kDevice),
         &ZeroOptions::optimizer_place);
    vary(places(given.weights_place, Memory::kDisk), &ZeroOptions::weights_place);
    vary(from_to(0, 3), &ZeroOptions::stage);
    vary(shard_sizes(computation), &ZeroOptions::shard_size);
    std::erase_if(all, [&](const MemorySettings& settings) {
      const ZeroOptions& zero = settings.zero;
      return (zero.stage < 3 && zero.weights_place.memory != given.weights_place.memory) ||
             farthest_memory(zero) != limits_.farthest.value_or(farthest_memory(zero));
    });
    return all;
  }

  // Takes the largest micro-batch that fits, up to the user's. Returns nothing unless a step then
  // takes less than `seconds`.
  std::optional<Candidate> tried(const MemorySettings& placement, double seconds) const {
    const int64_t samples = placement.batch.accumulation;
    std::optional<Candidate> found;
    for (int64_t size = 1; size <= std::min(start_.batch.micro_batch, samples); ++size) {
      if (samples % size != 0) continue;
      Candidate candidate{placement};
      candidate.settings.batch = {size, samples / size, placement.batch.data_ranks};
      candidate.footprint = economize(estimator_, candidate.settings, limits_.capacity);
      // A step of one pass needs no buffers to accumulate in, so it may fit where smaller ones do
      // not.
      if (limits_.with_margin.holds(candidate.footprint)) found = std::move(candidate);
    }
    if (!found) return std::nullopt;
    found->settings = spend_headroom(estimator_, found->settings, 0, limits_.capacity);
    found->seconds = step_seconds(estimator_, found->settings, workload_.hardware);
    return found->seconds < seconds ? found : std::nullopt;
  }

  FootprintEstimator& estimator_;
  const Workload& workload_;
  const MemorySettings& start_;
  const SearchLimits& limits_;
};

}  // namespace

std::optional<Candidate> fastest_layout(FootprintEstimator& estimator, const MemorySettings& start,
                                        const SearchLimits& limits) {
  return LayoutSearch(estimator, start, limits).run();
}

}  // namespace zerotrain
