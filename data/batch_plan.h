// Which samples each step takes. It depends on the data and the seed alone, so every layout trains
// on the same global batches.
#pragma once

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
};

// One rank's part of a step, and the totals over all ranks.
struct StepData : SampleSize {
  std::vector<Batch> micro_batches;  // equally many on every rank; some may be empty
};

class BatchPlan {
 public:
  // Without a seed, samples come in the order of the files.
  BatchPlan(const Dataset& dataset, BatchShape shape, std::optional<uint64_t> shuffle_seed);

  // Deals out the step at `position`, and moves that on. An epoch's last step may be short.
  StepData take(DataPosition& position, int data_rank) const;

 private:
  int64_t sample_at(DataPosition position) const;

  const Dataset& dataset_;
  BatchShape shape_;
  std::optional<uint64_t> shuffle_seed_;
};

}  // namespace zerotrain
