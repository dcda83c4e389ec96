#pragma once

#include "runtime/setup/run_plan.h"
#include "runtime/training/deepspeed_resume.h"

namespace zerotrain {

// The master weights and moments of DeepSpeed's checkpoint, under the names of this run's model.
class DeepSpeedState {
 public:
  DeepSpeedState() = default;
  // Throws InputError unless the run has the checkpoint's optimizer, trains the same tensors, and
  // gets the same values for the others from its base model.
  DeepSpeedState(const DeepSpeedCheckpoint& checkpoint, const Placement& placement);

  // Fills the engine's state, and restores its step and its loss scale. Collective.
  void load(const RunPlan& plan, EngineCore& engine) const;

 private:
  DeepSpeedProgress progress_;
  std::vector<TensorStore> stores_;  // in the order of kStateKinds
};

}  // namespace zerotrain
