// A run that goes on from DeepSpeed's checkpoint takes its settings from the command. This is what
// it takes from the checkpoint all the same, and what it says of the differences.
#pragma once

#include "runtime/setup/run_plan.h"
#include "runtime/training/deepspeed_resume.h"

namespace zerotrain {

// Returns `config` with the checkpoint's batch size and its adapter, unless the user gives others.
RunConfig resumed_config(RunConfig config, const DeepSpeedCheckpoint& checkpoint, Log& log);

// The position in the `current` data that DeepSpeed's run had reached.
DataPosition position_after(const DeepSpeedProgress& saved, const DataProgress& current,
                            ChangedData changed_data, Log& log);

// Throws InputError unless the run ends after the checkpoint's step.
void check_steps_are_left(const DeepSpeedCheckpoint& checkpoint, int64_t total_steps);

// Says where the run goes on, and what becomes of the data's order.
void announce_resume(const DeepSpeedCheckpoint& checkpoint, const DataProgress& start, Log& log);

void warn_of_other_settings(const DeepSpeedCheckpoint& checkpoint, const RunPlan& plan,
                            int64_t total_steps, Log& log);

}  // namespace zerotrain
