// The commands of zerotrain/commands.h, on a config that has been loaded.
#pragma once

#include "comm/job/job.h"
#include "runtime/config/config.h"
#include "zerotrain/commands.h"

namespace zerotrain {

TrainingOutcome train(Config config, Job& job, Observer& observer);
Json evaluate(Config config, Job& job, Observer& observer);
Json generate(Config config, Job& job, Observer& observer);
Json plan(Config config, Log& log);
Json preview_data(Config config, int64_t shown, Log& log);

}  // namespace zerotrain
