#include "runtime/planner/step_time.h"

#include "generation/cache.h"
#include "runtime/planner/generation_bounds.h"
#include "runtime/planner/price_list.h"
#include "runtime/planner/step.h"

namespace zerotrain {
namespace {

std::vector<BlockSeconds> seconds_of_blocks(FootprintEstimator& estimator,
                                            const MemorySettings& settings, const PriceList& prices,
                                            const StepShape& step) {
  const PlannedBatch tile = estimator.planned_batch(settings, step.tile_tokens());
  const auto tiles = static_cast<double>(step.tiles);
  std::vector<BlockSeconds> all;
  for (const auto& block : estimator.model_for(settings)) {
    const BlockSeconds one = estimator.workload().own_blocks.empty()
                                 ? prices.of_block(cost_of(*block, tile), step.tile_tokens())
                                 : BlockSeconds();
    all.push_back({tiles * one.forward, tiles * one.backward});
  }
  return all;
}

// Work on a side stream, and what it takes from the compute stream meanwhile.
struct SideWork {
  void add_collective(double time) {
    seconds += time;
    taken += pricing::kCollectiveGpuShare * time;
  }
  void add_kernel(double time) {
    seconds += time;
    taken += time;
  }
  // A copy runs beside the neighbouring blocks' collectives.
  void overlap_with(double time) { seconds = std::max(seconds, time); }

  double seconds = 0;
  double taken = 0;
};

class Replay {
 public:
  Replay(FootprintEstimator& estimator, const MemorySettings& settings,
         const pricing::Hardware& hardware)
      : layout_(estimator.layout_for(settings)),
        overlaps_(estimator.workload().device.gpu),
        prices_(hardware, estimator.workload(), settings),
        step_(settings, settings.passes.value(), estimator.workload().typical.sample),
        blocks_(seconds_of_blocks(estimator, settings, prices_, step_)),
        updated_(layout_.groups.size()) {
    if (settings.recompute != Recompute::kBlockFromHost) return;
    const PlannedBatch pass = estimator.planned_batch(settings, step_.tokens / step_.passes);
    stash_seconds_ = prices_.of_copy(pass.bytes_of(estimator.workload().architecture.hidden_size),
                                     Memory::kHost);
  }

  // The step is taken from the previous one's update until its own last reduction.
  double run() {
    const BlockTurns turns(layout_);
    update();
    run_pass(turns.first, step_.passes == 1);
    double in_between = 0;
    if (step_.passes > 2) {
      const double before = compute_;
      run_pass(turns.later, /*is_last=*/false);
      in_between = static_cast<double>(step_.passes - 3) * (compute_ - before);
    }
    if (step_.passes > 1) run_pass(turns.later, /*is_last=*/true);
    return std::max(compute_, reduced_[1]) + in_between;
  }

 private:
  void update() {
    const ZeroOptions& zero = layout_.options;
    double on_host = 0;
    for (int g = 0; g < std::ssize(layout_.groups); ++g) {
      const ParameterGroup& group = layout_.groups[g];
      if (!group.trainable || !zero.training) continue;
      // The gradient is read for its norm too.
      int64_t bytes = group.shard_size() *
                      (2 * size_of(layout_.options.sum_dtype()) + 2 * size_of(zero.master_dtype));
      if (layout_.storage[g].master) bytes += group.shard_size() * size_of(zero.dtype);
      for (const Storage& moment : layout_.storage[g].moments)
        bytes += 2 * moment.allocation.bytes();
      const double copy =
          prices_.of_copy(GroupBytes(layout_, g).updated_over_pcie,
                          zero.offloads_weights() ? zero.weights_place.memory : Memory::kHost);
      const double work = zero.offloads_optimizer()
                              ? prices_.of_host_work(bytes, zero.optimizer_place.memory)
                              : prices_.of_kernel(bytes);
      double& stream = zero.offloads_optimizer() && overlaps_ ? on_host : compute_;
      updated_[g] = stream += overlaps_ ? std::max(work, copy) : work + copy;
    }
  }

  SideWork fetch(const BlockTurn& turn) const {
    SideWork work;
    double uploads = 0;
    for (const int g : turn.fetched) {
      const ParameterGroup& group = layout_.groups[g];
      const GroupBytes bytes(layout_, g);
      work.add_collective(prices_.of_ring(layout_.sharding_of(g).ranks.shards(), bytes.gathered));
      const double upload =
          prices_.of_copy(bytes.uploaded, layout_.storage[g].weights.allocation.place.memory);
      (layout_.fills_on_demand(g) && !group.packing ? work.taken : uploads) += upload;
      if (!group.packing) continue;
      const double expansion =
          prices_.of_kernel(group.unsharded_size * size_of(layout_.options.dtype) +
                            size_of(DType::kFp32) * group.packing->words(group.unsharded_size));
      work.taken += expansion;
      if (!layout_.fills_on_demand(g)) work.seconds += expansion;
    }
    work.overlap_with(uploads);
    return work;
  }

  // The bytes that adding a pass's gradient to the step's sum moves.
  int64_t accumulated_bytes(int g) const {
    const ZeroOptions& zero = layout_.options;
    const ParameterGroup& group = layout_.groups[g];
    if (layout_.gradient_buffers.buffer_of_group[g] < 0 || !zero.accumulates) return 0;
    const bool in_matmul = overlaps_ && zero.dtype == DType::kBf16;
    const int64_t size = layout_.sharding_of(g).gradients ? group.shard_size()
                         : in_matmul ? group.unsharded_size - group.summed_in_matmul_size
                                     : group.unsharded_size;
    return size * (2 * size_of(zero.sum_dtype()) + size_of(zero.dtype));
  }

  SideWork reduce(const BlockTurn& turn, bool is_last) const {
    SideWork work;
    double on_host = 0;
    for (const int g : layout_.blocks[turn.block].groups) {
      if (!layout_.groups[g].trainable || layout_.groups[g].blocks.front() != turn.block) continue;
      const GroupBytes bytes(layout_, g);
      const StateRanks& ranks = layout_.sharding_of(g).ranks;
      const Memory optimizer = layout_.options.optimizer_place.memory;
      if (bytes.delivers_every_pass) {
        on_host += prices_.of_host_work(accumulated_bytes(g), optimizer);
      } else {
        work.add_kernel(prices_.of_kernel(accumulated_bytes(g)));
      }
      if (is_last || bytes.reduces_every_pass)
        work.add_collective(prices_.of_ring(ranks.shards(), bytes.reduced, bytes.laps));
      if (!is_last && !bytes.delivers_every_pass) continue;
      work.add_collective(prices_.of_ring(ranks.replicas(), bytes.to_replicas, 2));
      on_host = std::max(on_host, prices_.of_copy(bytes.downloaded, optimizer));
    }
    work.overlap_with(on_host);
    return work;
  }

  // A block's weights are fetched while the block before it runs. Its gradient buffer is the one of
  // the last block but one.
  void run_pass(const std::vector<BlockTurn>& turns, bool is_last) {
    double previous_start = compute_;
    for (const BlockTurn& turn : turns) {
      const SideWork fetched = fetch(turn);
      const SideWork reduced = turn.has_backward ? reduce(turn, is_last) : SideWork();
      const double work = (turn.has_forward ? blocks_[turn.block].forward : 0) +
                          (turn.has_backward ? blocks_[turn.block].backward : 0);
      if (!overlaps_) {
        compute_ +=
            work + stash_seconds_ + std::max(fetched.seconds, fetched.taken) + reduced.seconds;
        continue;
      }
      for (const int group : turn.fetched) gathered_ = std::max(gathered_, updated_[group]);
      gathered_ = std::max(gathered_, previous_start) + fetched.seconds;
      previous_start = std::max({compute_, gathered_, turn.has_backward ? reduced_[0] : 0});
      const double end = previous_start + std::max(work, stash_seconds_) + fetched.taken;
      if (turn.has_backward) reduced_ = {reduced_[1], std::max(reduced_[1], end) + reduced.seconds};
      compute_ = end + reduced.taken;
    }
  }

  const Layout& layout_;
  bool overlaps_;  // a CPU rank's streams take turns on the same cores
  PriceList prices_;
  StepShape step_;
  std::vector<BlockSeconds> blocks_;
  double stash_seconds_ = 0;  // to copy a block's input to the host, or back

  // When each stream is free, and when each group's update has ended.
  double compute_ = 0;
  double gathered_ = 0;
  std::array<double, 2> reduced_{};  // for the last two blocks
  std::vector<double> updated_;
};

double forward_seconds(FootprintEstimator& estimator, const MemorySettings& settings,
                       const PriceList& prices, int64_t tokens) {
  const PlannedBatch batch = estimator.planned_batch(settings, tokens * settings.grid.sequence);
  double seconds = 0;
  for (const auto& block : estimator.model_for(settings))
    seconds += prices.of_block(cost_of(*block, batch), 1).forward;
  return seconds;
}

// Every answer is taken to run to its limit. The stages of a pipeline work at the same time, each
// on a share of the sequences.
double generation_seconds(FootprintEstimator& estimator, const MemorySettings& settings,
                          const pricing::Hardware& hardware) {
  const GenerationWork& work = estimator.workload().generation.value();
  const GenerationBounds bounds = settings.generation.value_or(least_bounds(work));
  const PipelinePosition position =
      PipelinePosition::of(MeshPosition::of(0, settings.ranks(), settings.grid), settings.zero);
  const PriceList prices(hardware, estimator.workload(), settings);
  const int64_t prompt = ceil_div(work.prompt_tokens, work.answers);
  const int64_t limit = ceil_div(work.new_tokens, work.answers);
  const int64_t answers =
      ceil_div(settings.batch.global_batch() * settings.answers, position.replicas.size);
  const int64_t decodes = ceil_div(std::min(bounds.sequences, answers), position.stages.size);
  int64_t cache_bytes = 0;
  const GenerationBounds read{
      .sequences = decodes, .cache_tokens = round_up(decodes * (prompt + limit / 2), kPageTokens)};
  for (const Allocation& cached :
       cache_allocations(estimator.model_for(settings), {read, settings.zero.dtype}))
    cache_bytes += cached.bytes();
  const double token =
      forward_seconds(estimator, settings, prices, decodes) + prices.of_kernel(cache_bytes);
  const int64_t prefilled =
      ceil_div(ceil_div(answers, settings.answers) * prompt, position.stages.size);
  return forward_seconds(estimator, settings, prices, prefilled) +
         token * static_cast<double>(limit * ceil_div(answers, bounds.sequences));
}

}  // namespace

double step_seconds(FootprintEstimator& estimator, const MemorySettings& settings,
                    const pricing::Hardware& hardware) {
  double seconds = Replay(estimator, settings, hardware).run();
  if (FootprintEstimator* frozen = estimator.frozen())
    seconds += Replay(*frozen, estimator.settings_of_frozen(settings), hardware).run();
  if (estimator.workload().generation && settings.zero.training)
    seconds += generation_seconds(estimator, settings, hardware);
  return seconds;
}

}  // namespace zerotrain
