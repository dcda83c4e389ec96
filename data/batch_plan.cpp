#include "data/batch_plan.h"

#include <bit>

#include "core/random.h"

namespace zerotrain {

BatchPlan::BatchPlan(const Dataset& dataset, Grouping grouping, int64_t width,
                     std::optional<uint64_t> shuffle_seed)
    : dataset_(dataset),
      shape_(grouping.shape),
      bounds_(grouping.bounds),
      width_(width),
      shuffle_seed_(shuffle_seed) {}

// A Feistel network permutes the numbers of twice `half` bits, and is applied again while its
// result is no sample. So an order of any length takes no memory. Checkpoints rely on these very
// results.
int64_t BatchPlan::sample_at(DataPosition position) const {
  constexpr int kRounds = 8;
  if (!shuffle_seed_) return position.sample;
  const KeyedRandom random = KeyedRandom(*shuffle_seed_).with("shuffle").with(position.epoch);
  const auto count = static_cast<uint64_t>(dataset_.size());
  const int half = std::max(4, static_cast<int>(std::bit_width(count) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto number = static_cast<uint64_t>(position.sample);
  do {
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t low = number & mask;
      number = low << half | ((number >> half ^ random.bits(low * kRounds + round)) & mask);
    }
  } while (number >= count);
  return static_cast<int64_t>(number);
}

// A token meets about 12 times the squared width in a layer's weights, and the width for each token
// of its sequence in attention.
Load BatchPlan::load_of(const SampleSize& size) const {
  return {size.tokens, static_cast<double>(12 * width_) * static_cast<double>(size.tokens) +
                           static_cast<double>(size.squared_lengths)};
}

std::vector<Share> BatchPlan::micro_batches_of(int64_t samples) const {
  std::vector<Share> shares(round_up(ceil_div(samples, shape_.micro_batch), shape_.data_ranks));
  for (int64_t i = 0; i < samples; ++i) shares[i / shape_.micro_batch].push_back(i);
  return shares;
}

StepData BatchPlan::take(DataPosition& position, int data_rank) const {
  StepData step;
  std::vector<int64_t> samples(std::min(shape_.global_batch(), dataset_.size() - position.sample));
  std::vector<Load> loads;
  for (int64_t& sample : samples) {
    sample = sample_at(position);
    ++position.sample;
    step += dataset_.size_of_sample(sample);
    loads.push_back(load_of(dataset_.size_of_sample(sample)));
  }
  const auto batch_of = [&](const Share& share) {
    std::vector<Sequence> sequences;
    for (const int64_t place : share) {
      int64_t number = samples[place];
      for (Sequence sequence : dataset_[samples[place]]) {
        sequence.number = std::exchange(number, number + dataset_.size());
        sequences.push_back(sequence);
      }
    }
    return training_batch(sequences);
  };
  const std::vector<Share> shares = bounds_.fills() ? deal(loads, bounds_.tokens, shape_.data_ranks)
                                                    : micro_batches_of(std::ssize(samples));
  for (int64_t i = data_rank; i < std::ssize(shares); i += shape_.data_ranks) {
    step.passes.push_back(bounds_.tiles() ? tiled(shares[i], loads, bounds_.tile_tokens, batch_of)
                                          : Pass{batch_of(shares[i])});
  }
  dataset_.release_pages();

  if (position.sample == dataset_.size()) position = {position.epoch + 1, 0};
  return step;
}

}  // namespace zerotrain
