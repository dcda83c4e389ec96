// All that a run must remember besides its tensors.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "data/batching/batch_plan.h"
#include "engine/progress.h"

namespace zerotrain {

struct ValidationProgress {
  std::string fingerprint;  // of the held-out data and of how it is scored
  double initial_loss = 0;
  int64_t best_step = 0;  // 0 before there is one
  double best_loss = 0;
  int64_t since_best = 0;  // scorings
  bool keeps_best = false;
  std::string best_folder;  // of the checkpoints that hold it, if those are another run's
};

struct DataProgress {
  std::string fingerprint;
  int64_t samples = 0;
  int64_t seed = 0;
  bool shuffled = true;
  DataPosition position;
  std::optional<int64_t>
      clock;  // the time that a chat template was given, if it may print the date
  int rules = kSampleRules;
  std::map<std::string, std::string> commits;  // of the hub datasets, by name
  std::optional<int64_t> fitted_length;        // the --seq-len that the run found to fit its memory
  std::optional<Grouping> grouping;
  std::optional<ValidationProgress> validation;
  std::vector<int64_t> former_bests;  // steps that were kept, by losses that no longer count
  std::string reference;  // the fingerprint of the model that pairs are measured against, if any
  std::optional<int64_t>
      nominal_samples;           // the sum of the steps' batch sizes: the monitors' x axis
  std::string unscored_metrics;  // the last step's line, if its validation was cut short
};

}  // namespace zerotrain
