// Whether a run may write where it is about to.
#pragma once

#include "checkpoint/model_description.h"
#include "runtime/run/output_folder.h"
#include "runtime/run/run_options.h"

namespace zerotrain {

// The places of a run's export, and of the other kind that an earlier run may have left.
struct ExportPlaces {
  ExportPlaces(const Path& output, bool adapter);

  Path own;
  Path other;
};

// These throw InputError if the run would replace something that it reads, or that no run wrote.
void check_export(const RunOptions& run, const ExportPlaces& places,
                  const ModelDescription& exported, const Inputs& inputs);
// The checkpoints after `last_own_step` are moved aside.
void check_other_outputs(const RunOptions& run, const OutputFolder& output, int64_t last_own_step,
                         const std::optional<Path>& trace, const Inputs& inputs);

// Once the run is finished.
void remove_earlier_exports(const RunOptions& run, const ExportPlaces& places);

}  // namespace zerotrain
