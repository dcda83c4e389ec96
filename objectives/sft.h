#pragma once

#include "models/metric_accumulators.h"
#include "objectives/objective.h"

namespace zerotrain {

// Supervised fine-tuning: the mean cross-entropy of the targets. That is the head's own loss.
class Sft : public Objective {
 public:
  Batch batch_of(std::span<const int64_t> /*samples*/,
                 std::span<const Sequence> sequences) const override {
    return training_batch(sequences);
  }

  int64_t loss_denominator(const SampleSize& size) const override { return size.targets; }
  int64_t sample_count(const SampleSize& size) const override { return size.sequences; }

  Metrics step_metrics(std::span<const double> /*accumulators*/,
                       const SampleSize& /*size*/) const override {
    return {};
  }
  Metrics evaluation_metrics(std::span<const double> accumulators,
                             const SampleSize& size) const override {
    return {{"token_accuracy",
             accumulators[kArgmaxAccumulator.begin] / static_cast<double>(size.targets)}};
  }
};

}  // namespace zerotrain
