// Following the held-out loss through a run: its start, its best, and when to give up.
#pragma once

#include "checkpoint/saving/checkpoint.h"
#include "comm/job/job.h"
#include "runtime/output/run_options.h"

namespace zerotrain {

// When held-out data is scored, and what follows from it.
struct ValidationRules {
  // Decides --eval-steps.
  ValidationRules(RunConfig& config, int64_t total_steps);
  ValidationRules() = default;

  bool gives_up(const ValidationProgress& progress) const {
    return patience && progress.since_best >= *patience;
  }

  std::optional<int64_t> every;
  bool keeps_best = false;
  std::optional<int64_t> patience;
};

// Throws InputError for flags that need held-out data, if there is none.
void check_validation_flags(const RunConfig& config);

// Takes over the checkpoint's, unless its losses were of something else than `fingerprint`. A best
// checkpoint that was kept stays so, unless the config says otherwise. Collective.
void resume_validation(DataProgress& start, RunConfig& config, const Checkpoint& checkpoint,
                       const RunOptions& options, const std::optional<std::string>& fingerprint,
                       Job& job, Log& log);

Path best_checkpoint(const ValidationProgress& progress, const RunOptions& options);

// Of the held-out data and the objective.
std::string validation_fingerprint(const Dataset& held_out, const ObjectiveOptions& objective);

// Returns whether it is the best so far.
bool add_held_out_loss(ValidationProgress& progress, int64_t step, double loss);

}  // namespace zerotrain
