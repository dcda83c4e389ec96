#pragma once

#include "engine/engine_core.h"
#include "objectives/batch_source.h"
#include "objectives/pair_batch.h"

namespace zerotrain {

// The reference model's log-probabilities for a dataset's pairs. That model never changes, so each
// pair is scored once, and only if some step will need it. The dataset must outlive this object.
class ReferenceScores {
 public:
  struct Steps {
    BatchPlan batches;
    DataPosition first;
    int64_t count = 0;
  };

  explicit ReferenceScores(const Dataset& dataset);

  const PairScores& of(int64_t pair) const { return scores_[pair]; }

  bool lacks_some_for(const Steps& steps) const {
    return !steps_with_unscored_pairs(steps).empty();
  }
  // `engine` holds the reference model. Returns false if `stops` ends it early. Collective.
  bool compute(EngineCore& engine, const Steps& steps, bool shares_prefixes,
               const StopCheck& stops);

  // The form in which a checkpoint keeps the scores.
  std::string bytes() const;
  // Takes scores from the result of `bytes`, for the pairs that have none yet.
  void restore(std::string_view bytes);

 private:
  std::vector<DataPosition> steps_with_unscored_pairs(const Steps& steps) const;

  const Dataset& dataset_;
  std::vector<PairScores> scores_;  // NaN until the pair is scored
};

}  // namespace zerotrain
