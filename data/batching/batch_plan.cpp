#include "data/batching/batch_plan.h"

#include <bit>

#include "core/random.h"

namespace zerotrain {
namespace {

// A Feistel network permutes the numbers of 2 * `half` bits, and is applied again until its result
// is below `count`, so a shuffle of any length takes no memory. Resuming from a checkpoint relies
// on these exact results.
int64_t permuted(int64_t place, uint64_t count, const KeyedRandom& random) {
  constexpr int kRounds = 8;
  const int half = std::max(4, static_cast<int>(std::bit_width(count) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto number = static_cast<uint64_t>(place);
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t low = number & mask;
      number = low << half | ((number >> half ^ random.bits(low * kRounds + round)) & mask);
    }
  } while (number >= count);
  return static_cast<int64_t>(number);
}

}  // namespace

BatchPlan::BatchPlan(const Dataset& dataset, Grouping grouping, int64_t hidden_size,
                     std::optional<uint64_t> shuffle_seed)
    : dataset_(dataset),
      shape_(grouping.shape),
      step_samples_(grouping.step_samples()),
      bounds_(grouping.bounds),
      equal_tiles_(grouping.equal_tiles),
      hidden_size_(hidden_size),
      shuffle_seed_(shuffle_seed) {}

// In a mixture of sources, each source cycles through its own samples as often as its quota needs.
int64_t BatchPlan::sample_at(DataPosition position) const {
  const auto shuffled = [&](int64_t place, int64_t count, std::string_view what, int64_t cycle) {
    return shuffle_seed_
               ? permuted(place, count, KeyedRandom(*shuffle_seed_).with(what).with(cycle))
               : place;
  };
  int64_t place = shuffled(position.sample, dataset_.size(), "shuffle", position.epoch);
  const std::vector<int64_t>& quotas = dataset_.quotas();
  if (quotas.empty()) return place;
  size_t source = 0;
  while (place >= quotas[source]) place -= quotas[source++];
  const Range own = dataset_.samples_of_source(source);
  const auto [cycle, in_cycle] = std::div(position.epoch * quotas[source] + place, own.size());
  return own.begin + shuffled(in_cycle, own.size(), formatted("source {}", source), cycle);
}

// In one layer, a token costs about 12 * hidden_size^2 in the matmuls with the weights, and
// hidden_size for each token of its sequence in attention. The cost is their sum over hidden_size.
SampleCost BatchPlan::cost_of(const SampleSize& size) const {
  return {size.tokens, static_cast<double>(12 * hidden_size_) * static_cast<double>(size.tokens) +
                           static_cast<double>(size.squared_lengths)};
}

std::vector<SampleIndices> BatchPlan::micro_batches_of(int64_t samples) const {
  std::vector<SampleIndices> rank_batches(
      round_up(std::max<int64_t>(ceil_div(samples, shape_.micro_batch), 1), shape_.data_ranks));
  for (int64_t i = 0; i < samples; ++i) rank_batches[i / shape_.micro_batch].push_back(i);
  return rank_batches;
}

std::vector<int64_t> BatchPlan::take(DataPosition& position) const {
  std::vector<int64_t> samples(std::min(step_samples_, dataset_.size() - position.sample));
  for (int64_t& sample : samples) {
    sample = sample_at(position);
    ++position.sample;
  }
  if (position.sample == dataset_.size()) position = {position.epoch + 1, 0};
  return samples;
}

StepData BatchPlan::distribute(std::span<const int64_t> samples, int data_rank,
                               const BatchMaker& make) const {
  StepData step;
  std::vector<SampleSize> sizes;
  for (const int64_t sample : samples) step += sizes.emplace_back(dataset_.size_of_sample(sample));
  step.passes = passes_of(sizes, data_rank, [&](const SampleIndices& rank_batch) {
    std::vector<Sequence> sequences;
    std::vector<int64_t> own;
    for (const int64_t place : rank_batch) {
      int64_t number = own.emplace_back(samples[place]);
      for (Sequence sequence : dataset_[samples[place]]) {
        sequence.number = std::exchange(number, number + dataset_.size());
        sequences.push_back(sequence);
      }
    }
    return make(own, sequences);
  });
  dataset_.release_pages();
  return step;
}

std::vector<Pass> BatchPlan::passes_of(
    std::span<const SampleSize> samples, int data_rank,
    const std::function<Batch(const SampleIndices&)>& batch_of) const {
  std::vector<SampleCost> costs;
  for (const SampleSize& sample : samples) costs.push_back(cost_of(sample));
  std::vector<Pass> passes;
  const std::vector<SampleIndices> rank_batches =
      bounds_.fills() ? balance(costs, bounds_.tokens, shape_.data_ranks)
                      : micro_batches_of(std::ssize(samples));
  for (int64_t i = data_rank; i < std::ssize(rank_batches); i += shape_.data_ranks) {
    std::vector<SampleIndices> tiles = tiles_of(rank_batches[i], costs, bounds_);
    for (int64_t rank = 0; equal_tiles_ && rank < shape_.data_ranks; ++rank) {
      const size_t theirs = tiles_of(rank_batches[i - data_rank + rank], costs, bounds_).size();
      tiles.resize(std::max(tiles.size(), theirs));
    }
    std::ranges::transform(tiles, std::back_inserter(passes.emplace_back()), batch_of);
  }
  return passes;
}

}  // namespace zerotrain
