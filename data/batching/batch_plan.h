// Decides which samples each step takes. That depends only on the data and the seed, so every
// parallel layout trains on the same global batches.
#pragma once

#include "data/batching/passes.h"
#include "data/dataset.h"

namespace zerotrain {

struct DataPosition {
  int64_t epoch = 0;
  int64_t sample = 0;  // how many of the epoch's samples have been taken
};

struct BatchShape {
  int64_t micro_batch = 1;
  int64_t accumulation = 1;
  int64_t data_ranks = 1;

  int64_t global_batch() const { return micro_batch * accumulation * data_ranks; }
  bool operator==(const BatchShape&) const = default;
};

// How a step's samples are divided among the ranks, and into passes and tiles.
struct Grouping {
  BatchShape shape;
  PassBounds bounds;
  std::optional<int64_t> samples;  // the samples in a step, if they do not fill `shape`
  bool equal_tiles = false;  // the ranks exchange tokens, so their passes need equally many tiles

  int64_t step_samples() const { return samples.value_or(shape.global_batch()); }
};

// One rank's part of a step, and the totals over all ranks.
struct StepData : SampleSize {
  std::vector<Pass> passes;  // every rank has the same number
};

// Builds a batch from some samples' indices in the dataset, and from their sequences.
using BatchMaker =
    std::function<Batch(std::span<const int64_t> samples, std::span<const Sequence> sequences)>;

class BatchPlan {
 public:
  // Without a seed, samples come in the order of the files. The model's `hidden_size` weighs the
  // quadratic cost of attention when samples are balanced over the ranks.
  BatchPlan(const Dataset& dataset, Grouping grouping, int64_t hidden_size,
            std::optional<uint64_t> shuffle_seed);

  const Dataset& dataset() const { return dataset_; }
  const PassBounds& bounds() const { return bounds_; }
  int64_t data_ranks() const { return shape_.data_ranks; }
  int64_t steps_per_epoch() const { return ceil_div(dataset_.size(), step_samples_); }

  // Returns the samples of the step at `position`, and advances `position`. An epoch's last step
  // may be short.
  std::vector<int64_t> take(DataPosition& position) const;
  StepData distribute(std::span<const int64_t> samples, int data_rank,
                      const BatchMaker& make) const;
  // The same for samples that are not the dataset's, of which only the sizes are known.
  std::vector<Pass> passes_of(std::span<const SampleSize> samples, int data_rank,
                              const std::function<Batch(const SampleIndices&)>& batch_of) const;

 private:
  int64_t sample_at(DataPosition position) const;
  SampleCost cost_of(const SampleSize& size) const;
  std::vector<SampleIndices> micro_batches_of(int64_t samples) const;

  const Dataset& dataset_;
  BatchShape shape_;
  int64_t step_samples_;
  PassBounds bounds_;
  bool equal_tiles_;
  int64_t hidden_size_;
  std::optional<uint64_t> shuffle_seed_;
};

}  // namespace zerotrain
