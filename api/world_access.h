#pragma once

#include "comm/job/job.h"
#include "runtime/config/run_config.h"
#include "zerotrain/world.h"

namespace zerotrain {

class WorldAccess {
 public:
  static World make(std::unique_ptr<Job> job) { return World(std::move(job)); }
  static Job& job_of(World& world) { return *world.job_; }
};

// The config of a run on these ranks, once they have agreed on it. Collective.
RunConfig agreed_config(const Settings& settings, Job& job, Log& log);

}  // namespace zerotrain
