#include "data/batch_plan.h"

#include <numeric>

#include "core/random.h"

namespace zerotrain {

BatchPlan::BatchPlan(const Dataset& dataset, BatchShape shape, std::optional<uint64_t> shuffle_seed)
    : dataset_(dataset), shape_(shape), shuffle_seed_(shuffle_seed), order_(dataset.size()) {}

// Not std::shuffle: its results differ between standard libraries, and checkpoints rely on these.
void BatchPlan::order_epoch(int64_t epoch) {
  if (std::exchange(ordered_epoch_, epoch) == epoch) return;
  std::iota(order_.begin(), order_.end(), 0);
  if (!shuffle_seed_) return;
  const KeyedRandom random = KeyedRandom(*shuffle_seed_).with("shuffle").with(epoch);
  for (size_t i = order_.size(); i > 1; --i) std::swap(order_[i - 1], order_[random.bits(i) % i]);
}

StepData BatchPlan::take(DataPosition& position, int data_rank) {
  order_epoch(position.epoch);
  StepData step{.samples = std::min(shape_.global_batch(), dataset_.size() - position.sample)};
  std::vector<std::vector<Sequence>> own(
      ceil_div(step.samples, shape_.micro_batch * shape_.data_ranks));
  for (int64_t i = 0; i < step.samples; ++i) {
    const Sequence sample = dataset_[order_[position.sample + i]];
    step.tokens += std::ssize(sample.tokens);
    step.squared_lengths += std::ssize(sample.tokens) * std::ssize(sample.tokens);
    step.targets += sample.target_count();
    const int64_t micro_batch = i / shape_.micro_batch;
    if (micro_batch % shape_.data_ranks == data_rank)
      own[micro_batch / shape_.data_ranks].push_back(sample);
  }
  for (const std::vector<Sequence>& samples : own)
    step.micro_batches.push_back(training_batch(samples));

  position.sample += step.samples;
  if (position.sample == dataset_.size()) position = {position.epoch + 1, 0};
  return step;
}

}  // namespace zerotrain
