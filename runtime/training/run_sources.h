#pragma once

#include "runtime/setup/reference_model.h"
#include "runtime/training/training_plan.h"

namespace zerotrain {

// A run's batch sources and its reference model. The constructor is collective. It checks the
// reference, and computes no scores.
struct RunSources {
  RunSources(const TrainingPlan& plan, const Path& checkpoints, const EngineBuilder& builder);

  DatasetSource training;
  std::optional<DatasetSource> held_out;
  ReferenceModel reference;
};

}  // namespace zerotrain
