// Opens a run's datasets, prepared for its model as the flags say.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "data/encoding/token_cache.h"
#include "data/readers/finding.h"
#include "runtime/config/run_config.h"
#include "runtime/setup/hub_data.h"

namespace zerotrain {

// Returns --seq-len, or the default length of text chunks and packed samples.
int64_t seq_len_of(const RunConfig& config, const Architecture& architecture);

// Whether the user has left it to the run to find the --seq-len that fits its memory.
bool may_fit_length(const RunConfig& config);

struct DataSource {
  // `cores` are those of the whole host. Collective.
  DataSource(const RunConfig& config, const StoredModel& model, std::vector<int> cores, Job& job);

  // Makes the records prompts that are to be answered. `check` may be null.
  void take_prompts(std::function<void(const EncodedPrompt&)> check);

  // Opens --data, less the records that --eval-split holds out. Collective.
  Dataset training(Job& job, Log& log);
  // Opens --eval-data, or the records that --eval-split holds out. Collective.
  std::optional<Dataset> held_out(Job& job, Log& log);
  // Opens every record of the files that a flag names. Collective.
  Dataset open(const RunConfig::Texts& files, Use use, Job& job, Log& log) {
    return open(files, use, options, job, log);
  }

  // Finds the files that a flag names, and downloads those of a hub dataset. Not collective.
  Sources find(const RunConfig::Texts& files, Use use, Job& job, Log& log);

  DataOptions options;
  Preparation preparation;
  // The commits of the hub datasets that were opened, or that a resume has pinned.
  DatasetCommits commits;

 private:
  Dataset open(const RunConfig::Texts& files, Use use, const DataOptions& own, Job& job, Log& log);

  const RunConfig& config_;
};

}  // namespace zerotrain
