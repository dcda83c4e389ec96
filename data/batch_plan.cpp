#include "data/batch_plan.h"

#include <bit>

#include "core/random.h"

namespace zerotrain {

BatchPlan::BatchPlan(const Dataset& dataset, BatchShape shape, std::optional<uint64_t> shuffle_seed)
    : dataset_(dataset), shape_(shape), shuffle_seed_(shuffle_seed) {}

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

StepData BatchPlan::take(DataPosition& position, int data_rank) const {
  StepData step;
  const int64_t samples = std::min(shape_.global_batch(), dataset_.size() - position.sample);
  std::vector<std::vector<Sequence>> own(ceil_div(samples, shape_.micro_batch * shape_.data_ranks));
  for (int64_t i = 0; i < samples; ++i, ++position.sample) {
    const int64_t sample = sample_at(position);
    step += dataset_.size_of_sample(sample);
    const int64_t micro_batch = i / shape_.micro_batch;
    if (micro_batch % shape_.data_ranks != data_rank) continue;
    int64_t number = sample;
    for (Sequence sequence : dataset_[sample]) {
      sequence.number = std::exchange(number, number + dataset_.size());
      own[micro_batch / shape_.data_ranks].push_back(sequence);
    }
  }
  for (const std::vector<Sequence>& sequences : own)
    step.micro_batches.push_back(training_batch(sequences));
  dataset_.release_pages();

  if (position.sample == dataset_.size()) position = {position.epoch + 1, 0};
  return step;
}

}  // namespace zerotrain
