#include "runtime/planner/traffic.h"

#include "runtime/planner/step.h"

namespace zerotrain {
namespace {

class TrafficCounter {
 public:
  TrafficCounter(int64_t ranks, int64_t ranks_a_host)
      : ranks_(ranks), ranks_a_host_(ranks_a_host) {}

  // In one lap, each rank sends all but one part of `bytes` to the next.
  void add_laps(MeshView ring, int64_t laps, int64_t bytes) {
    add_sends(ring, 1, laps * (bytes - bytes / ring.size));
  }

  void add_all_to_all(MeshView group, int64_t bytes) {
    for (int distance = 1; distance < group.size; ++distance)
      add_sends(group, distance, bytes / group.size);
  }

  Traffic traffic;

 private:
  // Each rank sends `bytes` to the rank that is `distance` places further round its group.
  void add_sends(MeshView group, int distance, int64_t bytes) {
    for (int64_t rank = 0; bytes > 0 && rank < ranks_; ++rank) {
      const int64_t place = rank / group.stride % group.size;
      const int64_t peer = rank + ((place + distance) % group.size - place) * group.stride;
      (rank / ranks_a_host_ == peer / ranks_a_host_ ? traffic.within_hosts
                                                    : traffic.between_hosts) += bytes;
    }
  }

  int64_t ranks_;
  int64_t ranks_a_host_;
};

}  // namespace

Traffic traffic_of(FootprintEstimator& estimator, const MemorySettings& settings) {
  const Workload& workload = estimator.workload();
  const Layout& layout = estimator.layout_for(settings);
  const StepShape step(settings, settings.passes.value(), workload.typical.sample);
  // Generation gathers each group once.
  std::vector<int64_t> fetches(layout.groups.size(), workload.generation ? 1 : 0);
  const BlockTurns turns(layout);
  for (const auto& [pass, times] :
       {std::pair(&turns.first, int64_t{1}), {&turns.later, step.passes - 1}}) {
    for (const BlockTurn& turn : *pass) {
      for (const int group : turn.fetched) fetches[group] += times;
    }
  }

  TrafficCounter counter(settings.ranks(), workload.local_ranks);
  for (int group = 0; group < std::ssize(layout.groups); ++group) {
    const GroupBytes bytes(layout, group);
    const StateRanks& ranks = layout.sharding_of(group).ranks;
    const int64_t deliveries = bytes.delivers_every_pass ? step.passes : 1;
    counter.add_laps(ranks.shards(), fetches[group], bytes.gathered);
    counter.add_laps(ranks.shards(), bytes.laps * (bytes.reduces_every_pass ? step.passes : 1),
                     bytes.reduced);
    counter.add_laps(ranks.replicas(), 2 * deliveries, bytes.to_replicas);
    counter.traffic.to_and_from_host +=
        fetches[group] * bytes.uploaded + deliveries * bytes.downloaded + bytes.updated_over_pcie;
  }

  const PlannedBatch batch = estimator.planned_batch(settings, step.tokens);
  const Architecture& model = workload.architecture;
  if (settings.recompute == Recompute::kBlockFromHost)
    counter.traffic.to_and_from_host += 2 * batch.bytes_of(model.hidden_size) * (model.depth() - 1);
  const Cost in_blocks = cost_of(estimator.model_for(settings), batch);
  const MeshPosition position = MeshPosition::of(0, settings.ranks(), settings.grid);
  // An all-reduce takes two laps.
  counter.add_laps(position.tensor, 2, bytes_in_a_pass(in_blocks.all_reduces, settings));
  counter.add_all_to_all(position.sequence, bytes_in_a_pass(in_blocks.head_exchanges, settings));
  counter.add_all_to_all(position.experts, bytes_in_a_pass(in_blocks.expert_exchanges, settings));
  if (FootprintEstimator* frozen = estimator.frozen()) {
    const Traffic own = traffic_of(*frozen, estimator.settings_of_frozen(settings));
    counter.traffic.within_hosts += own.within_hosts;
    counter.traffic.between_hosts += own.between_hosts;
    counter.traffic.to_and_from_host += own.to_and_from_host;
  }
  return counter.traffic;
}

}  // namespace zerotrain
