// How the flags say that data is prepared for a model.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "data/encoding/token_cache.h"
#include "data/readers/finding.h"
#include "runtime/config/run_config.h"
#include "runtime/setup/hub_data.h"

namespace zerotrain {

// --seq-len, or the length that texts and packs have without it.
int64_t window_of(const RunConfig& config, const Architecture& architecture);

// Whether the user has left it to the run to find the --seq-len that fits its memory.
bool may_fit_length(const RunConfig& config);

struct DataSource {
  // `cores` are those of the whole host. Collective.
  DataSource(const RunConfig& config, const StoredModel& model, std::vector<int> cores, Job& job);

  // These are collective. The first is of --data, less what is held out.
  Dataset training(Job& job, Log& log);
  std::optional<Dataset> held_out(Job& job, Log& log);
  // All that a flag names.
  Dataset open(const RunConfig::Texts& files, Use use, Job& job, Log& log) {
    return open(files, use, options, job, log);
  }

  DataOptions options;
  Preparation preparation;
  DatasetCommits commits;  // of the hub datasets that were opened, or that a resume has pinned

 private:
  Dataset open(const RunConfig::Texts& files, Use use, const DataOptions& own, Job& job, Log& log);

  const RunConfig& config_;
};

}  // namespace zerotrain
