#pragma once

#include "runtime/setup/reference_model.h"
#include "runtime/training/training_plan.h"

namespace zerotrain {

// A run's data under its objective. The constructor is collective, and only checks.
struct RunSources {
  RunSources(const TrainingPlan& plan, const Path& checkpoints, const EngineBuilder& builder);

  DatasetSource training;
  std::optional<DatasetSource> held_out;
  ReferenceModel reference;
};

}  // namespace zerotrain
