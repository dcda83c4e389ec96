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

// Parses the run's config, and checks that all ranks have the same one. Collective.
RunConfig agreed_config(const Settings& settings, Job& job, Log& log);

}  // namespace zerotrain
