#pragma once

#include "objectives/distillation.h"
#include "objectives/rewards/reward_set.h"
#include "runtime/setup/reference_model.h"
#include "runtime/training/training_plan.h"

namespace zerotrain {

// Where a run's batches come from: its data, its rewards and its frozen models. All calls are
// collective.
class RunSources {
 public:
  // Checks the rewards and the reference, and loads no weights.
  RunSources(const TrainingPlan& plan, const Rewards& rewards, const Path& checkpoints,
             const EngineBuilder& builder);

  // Call this once the trained model's engine runs. It starts any frozen model beside it.
  void start(EngineCore& engine);

  BatchSource& training() const { return *training_; }
  BatchSource* held_out() const { return held_out_.get(); }
  ReferenceModel& reference() { return reference_.value(); }
  // What checkpoints record of the teacher or the reference.
  std::string fingerprint() const {
    return plan_.frozen ? plan_.start.reference : reference_.value().fingerprint();
  }

 private:
  BatchPlan training_batches() const;
  std::unique_ptr<BatchSource> source_for(const BatchPlan& batches, EngineCore& engine,
                                          bool is_held_out);

  const TrainingPlan& plan_;
  const EngineBuilder& builder_;
  std::optional<RewardSet> rewards_;
  std::unique_ptr<EngineCore> frozen_;
  std::optional<Teacher> teacher_;
  std::unique_ptr<BatchSource> training_;
  std::unique_ptr<BatchSource> held_out_;
  std::optional<ReferenceModel> reference_;
};

// What the checkpoint's batch source had to remember; empty if nothing.
std::string source_state_of(const std::optional<Checkpoint>& checkpoint);

}  // namespace zerotrain
