// The model that DPO and IPO measure gains against. It never changes, so its scores are taken
// before the first step and kept with the checkpoints, and a run holds one model at a time.
#pragma once

#include "objectives/reference_scores.h"
#include "runtime/setup/engine_builder.h"

namespace zerotrain {

// It does nothing for an objective that has none. All of its calls but the const ones are
// collective.
class ReferenceModel {
 public:
  // Some steps of a source, whose pairs must have their scores.
  struct Need {
    static Need for_epoch_of(DatasetSource& source) {
      return of(source, {}, source.batches().steps_per_epoch());
    }
    static Need of(DatasetSource& source, DataPosition first, int64_t steps) {
      return {source.objective().reference_scores(), {source.batches(), first, steps}};
    }
    const Dataset& dataset() const { return steps.batches.dataset(); }

    ReferenceScores* scores;
    ReferenceScores::Steps steps;
  };

  // Takes the scores that the checkpoint has, and those that `save_scores` left in `folder`. Checks
  // that the rest can be had, or throws InputError.
  ReferenceModel(const RunPlan& run, std::vector<Need> needs, const Checkpoint* resumed,
                 const EngineBuilder& builder, Path folder = {});

  // Before the run's engine starts, and after. One of the two does the work. They return false if
  // they are stopped.
  bool score_with_its_own_engine(const StopCheck& stops = nullptr);
  bool score_with(EngineCore& engine, const StopCheck& stops);
  // For a run that stops before it has a checkpoint with them. Returns whether there are any.
  bool save_scores() const;

  const std::string& fingerprint() const { return fingerprint_; }
  // For a checkpoint.
  ModelFiles files() const;

 private:
  std::string file_name(const Need& need) const;
  Path loose_file(const Need& need) const;
  bool lacks_scores() const;

  const EngineBuilder& builder_;
  std::vector<Need> needs_;
  Path folder_;
  std::string fingerprint_;
  std::string precision_;
  std::optional<RunPlan> own_plan_;
};

}  // namespace zerotrain
