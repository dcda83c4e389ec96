// Chooses a checkpoint of DeepSpeed to resume from, and ties the output folder's run to it.
#pragma once

#include "checkpoint/formats/deepspeed_import.h"
#include "checkpoint/formats/deepspeed_progress.h"
#include "checkpoint/saving/checkpoint.h"
#include "comm/job/job.h"
#include "runtime/output/output_folder.h"
#include "runtime/output/run_options.h"

namespace zerotrain {

struct DeepSpeedCheckpoint {
  // The folder in which the Trainer saves the model's config, and an adapter.
  Path trainer_folder() const { return canonical(folder).parent_path(); }

  Path folder;  // the folder with the shards
  DeepSpeedProgress progress;
  DeepSpeedTensors tensors;
};

// Returns the checkpoint that --resume names, or under "auto" the one in the output folder, if it
// has any. Among the Trainer's checkpoint-N folders that is the newest intact one. The ranks share
// the work of verifying it. Throws InputError. Collective.
std::optional<DeepSpeedCheckpoint> choose_deepspeed_checkpoint(const RunConfig& given,
                                                               const RunOptions& options, Job& job,
                                                               Log& log);

// Adds to the `settings` of a run's checkpoints which checkpoint of DeepSpeed it descends from.
void record_origin(Json& settings, const std::optional<Checkpoint>& checkpoint,
                   const DeepSpeedCheckpoint* deepspeed);

// Where --resume names DeepSpeed's checkpoint, these two throw InputError if the output folder
// holds a run that did not begin there. The first is for a folder with a checkpoint.
void check_descends_from_foreign(const Checkpoint& newest, const RunOptions& options, Log& log);
void check_folder_follows(const DeepSpeedCheckpoint& deepspeed, const RunOptions& options,
                          const OutputFolder& folder);

}  // namespace zerotrain
