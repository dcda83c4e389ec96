// The settings that change a run's results go into its checkpoints, and a resume starts from them.
#pragma once

#include "runtime/config/run_config.h"

namespace zerotrain {

bool changes_results(const AnySetting& setting);

// What a checkpoint records. `given` is the config before the run decided its defaults.
Json settings_to_record(const RunConfig& given, const RunConfig& decided);

// Takes from `record` whatever the user does not give anew: on the command line, or in a config
// file that says something else than it did then. `batch` is that of the checkpoint's steps.
void inherit_settings(RunConfig& config, const Json& record, const Grouping& batch, Log& log);

}  // namespace zerotrain
