// A dataset under a run's objective: its batches, and the figures that they give.
#pragma once

#include "runtime/run/run_plan.h"

namespace zerotrain {

// Collective: whether any rank has been asked to stop.
using StopCheck = std::function<bool()>;

// It refers to the plan and the dataset. Its calls that take an engine are collective.
class Scoring {
 public:
  Scoring(const RunPlan& plan, const Dataset& dataset);

  const Dataset& dataset() const { return dataset_; }
  // In steps of this shape, or else in the order of the files and many at once.
  BatchPlan steps(std::optional<uint64_t> shuffle_seed) const;
  BatchPlan in_order() const;
  int64_t steps_in_order() const;

  StepData deal_out(const BatchPlan& batches, std::span<const int64_t> samples) const;
  // What the loss is a mean over: targets, or pairs.
  int64_t terms_in(const SampleSize& size) const;
  int64_t samples_in(const SampleSize& size) const {
    return plan_.placement.preference ? size.pairs : size.sequences;
  }
  // After a step.
  Metrics figures_of(const EngineCore& engine, const SampleSize& step) const;

  // "loss" over all of it, and "token_accuracy" or the rewards.
  // Nothing if it is stopped.
  std::optional<Metrics> evaluate(EngineCore& engine, const StopCheck& stops) const;
  Metrics evaluate(EngineCore& engine) const { return evaluate(engine, nullptr).value(); }

  // The reference's scores are taken once, of the pairs that some steps will need.
  struct Steps {
    BatchPlan batches;
    DataPosition first;
    int64_t count = 0;
  };
  bool lacks_reference_for(const Steps& steps) const {
    return !steps_with_unscored_pairs(steps).empty();
  }
  // Returns false if it is stopped.
  bool score_with_reference(EngineCore& engine, const Steps& steps, const StopCheck& stops);
  // As a checkpoint keeps them. Scores that are known already stay.
  std::string reference_bytes() const;
  void restore_reference(std::string_view bytes);

 private:
  std::vector<DataPosition> steps_with_unscored_pairs(const Steps& steps) const;

  const RunPlan& plan_;
  const Dataset& dataset_;
  std::vector<PairScores> reference_;  // for each pair; NaN until it is scored
};

}  // namespace zerotrain
