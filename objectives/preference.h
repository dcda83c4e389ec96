#pragma once

#include "objectives/objective.h"
#include "objectives/reference_scores.h"

namespace zerotrain {

// DPO, IPO and SimPO, which prefer each pair's chosen answer to its rejected one. A pair is one
// sample, so both of its answers lie in the same tile.
class Preference final : public Objective {
 public:
  Preference(const ObjectiveOptions& options, const Dataset& dataset);

  Batch batch_of(std::span<const int64_t> pairs,
                 std::span<const Sequence> sequences) const override;

  int64_t loss_denominator(const SampleSize& size) const override { return size.pairs; }
  int64_t sample_count(const SampleSize& size) const override { return size.pairs; }

  Metrics step_metrics(std::span<const double> accumulators, const SampleSize& size) const override;
  Metrics evaluation_metrics(std::span<const double> accumulators,
                             const SampleSize& size) const override {
    return step_metrics(accumulators, size);
  }

  ReferenceScores* reference_scores() override { return reference_ ? &*reference_ : nullptr; }

 private:
  ObjectiveOptions options_;
  const Dataset& dataset_;
  std::optional<ReferenceScores> reference_;
};

}  // namespace zerotrain
