// The settings that change a run's results go into its checkpoints, and a resume starts from them.
#pragma once

#include "runtime/config/run_config.h"

namespace zerotrain {

bool changes_results(const AnySetting& setting);

// The settings that a checkpoint records. `given` is the config before the run decided its
// defaults.
Json settings_to_record(const RunConfig& given, const RunConfig& decided);

// Takes from `record` every setting that the user does not give anew, either on the command line or
// by changing its value in the config file. `batch` has the checkpoint's batch sizes.
void inherit_settings(RunConfig& config, const Json& record, const Grouping& batch, Log& log);

}  // namespace zerotrain
