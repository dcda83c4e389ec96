// All that a run must remember besides its tensors.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "data/batching/batch_plan.h"
#include "engine/progress.h"

namespace zerotrain {

// The file in which a checkpoint keeps what its run's batch source must remember.
constexpr const char* kSourceStateFile = "rollouts.cbor";

// A reward counts as a loss of the opposite sign.
struct ValidationProgress {
  std::string fingerprint;  // identifies the held-out data and how it is evaluated
  double initial_loss = 0;
  int64_t best_step = 0;  // 0 until there is a best step
  double best_loss = 0;
  int64_t since_best = 0;  // evaluations since the best step
  bool keeps_best = false;
  std::string best_folder;  // the checkpoint folder with the best step, if it is another run's
};

struct DataProgress {
  std::string fingerprint;
  int64_t samples = 0;
  int64_t seed = 0;
  bool shuffled = true;
  DataPosition position;
  // The time that a chat template was given, if the template may print the date.
  std::optional<int64_t> clock;
  int rules = kSampleRules;
  std::map<std::string, std::string> commits;  // each hub dataset's commit, by its name
  std::optional<int64_t> fitted_length;        // the --seq-len that the run found to fit its memory
  std::optional<Grouping> grouping;
  // For a run that generates: its sequences at once, and the tokens of a prefill and of the cache.
  std::optional<std::array<int64_t, 3>> generation;
  std::optional<ValidationProgress> validation;
  std::vector<int64_t> former_bests;  // steps kept as best under losses that no longer count
  std::string reference;  // the fingerprint of the reference model or of the teacher, if any
  // The sum of the steps' batch sizes, which is the monitors' x axis.
  std::optional<int64_t> nominal_samples;
  std::string unscored_metrics;  // the last step's metrics line, if its validation was interrupted
};

}  // namespace zerotrain
