// The model that DPO and IPO measure gains against. It never changes, so its scores are taken
// before the first step and kept with the checkpoints, and a run holds one model at a time.
#pragma once

#include "runtime/run/assembly.h"
#include "runtime/run/scoring.h"

namespace zerotrain {

// It does nothing for an objective that has none. All of its calls but the const ones are
// collective.
class Reference {
 public:
  struct Need {
    Scoring* scoring;
    Scoring::Steps steps;
  };

  static Need for_all_of(Scoring& scoring) {
    return {&scoring, {scoring.in_order(), {}, scoring.steps_in_order()}};
  }

  // Takes the scores that the checkpoint has, and those that `save_scores` left in `folder`. Checks
  // that the rest can be had, or throws InputError.
  Reference(const RunPlan& run, std::vector<Need> needs, const Checkpoint* resumed,
            const Assembly& assembly, Path folder = {});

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

  const Assembly& assembly_;
  std::vector<Need> needs_;
  Path folder_;
  std::string fingerprint_;
  std::string precision_;
  std::optional<RunPlan> own_plan_;
};

}  // namespace zerotrain
