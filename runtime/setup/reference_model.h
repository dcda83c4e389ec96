// The reference model of DPO and IPO. It never changes, so its scores are computed before the first
// step and kept with the checkpoints, and a run holds one model at a time.
#pragma once

#include "objectives/reference_scores.h"
#include "runtime/setup/engine_builder.h"

namespace zerotrain {

// This class does nothing for an objective without a reference. Its non-const calls are collective.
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

  // Takes the scores that the checkpoint has, and those that `save_scores` left in `folder`. Throws
  // InputError if the remaining scores cannot be computed.
  ReferenceModel(const RunPlan& run, std::vector<Need> needs, const Checkpoint* resumed,
                 const EngineBuilder& builder, Path folder = {});

  // Call `score_with_its_own_engine` before the run's engine starts, and `score_with` after. One of
  // the two does the work. Each returns false if `stops` ends it early.
  bool score_with_its_own_engine(const StopCheck& stops = nullptr);
  bool score_with(EngineCore& engine, const StopCheck& stops);
  // Saves the scores of a run that stops before any checkpoint holds them. Returns whether there
  // are any.
  bool save_scores() const;

  const std::string& fingerprint() const { return fingerprint_; }
  // The score files that a checkpoint keeps.
  ModelFiles files() const;

 private:
  std::string file_name(const Need& need) const;
  Path standalone_file(const Need& need) const;
  bool lacks_scores() const;

  const EngineBuilder& builder_;
  std::vector<Need> needs_;
  Path folder_;
  std::string fingerprint_;
  std::string precision_;
  bool shares_prefixes_ = false;
  std::optional<RunPlan> own_plan_;
};

}  // namespace zerotrain
