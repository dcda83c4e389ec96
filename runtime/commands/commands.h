// The commands of zerotrain/commands.h, as overloads that take a loaded config.
#pragma once

#include "comm/job/job.h"
#include "runtime/config/run_config.h"
#include "zerotrain/commands.h"

namespace zerotrain {

TrainingOutcome train(const RunConfig& given, const Rewards& rewards, Job& job, Observer& observer);
Json evaluate(const RunConfig& config, Job& job, Observer& observer);
Json generate(const RunConfig& config, Job& job, Observer& observer);
void chat(const RunConfig& config, const Conversant& user, Job& job, Observer& observer);
Json plan(const RunConfig& given, Log& log);
Json preview_data(const RunConfig& config, int64_t shown, Log& log);

}  // namespace zerotrain
