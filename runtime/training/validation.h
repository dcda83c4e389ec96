// Tracks the held-out loss through a run: its starting value, its best, and early stopping.
#pragma once

#include "checkpoint/saving/checkpoint.h"
#include "comm/job/job.h"
#include "runtime/output/run_options.h"

namespace zerotrain {

// The metric that decides which step is the best.
struct HeldOutMetric {
  static HeldOutMetric of(const RunConfig& config) {
    return traits_of(*config.objective).takes_rewards ? HeldOutMetric{"reward", "highest", -1}
                                                      : HeldOutMetric();
  }

  const char* name = "loss";
  const char* best = "lowest";
  double sign = 1;  // ValidationProgress has the metric times this
};

// When the held-out data is evaluated, and whether the run keeps its best step or stops early.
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
  HeldOutMetric metric;
};

// Throws InputError for flags that need held-out data, if there is none.
void check_validation_flags(const RunConfig& config);

// Copies the checkpoint's validation progress into `start`, unless its losses have another
// `fingerprint`. --keep-best stays on if the checkpoint's run had it, unless the config says
// otherwise. Collective.
void resume_validation(DataProgress& start, RunConfig& config, const Checkpoint& checkpoint,
                       const RunOptions& options, const std::optional<std::string>& fingerprint,
                       Job& job, Log& log);

Path best_checkpoint(const ValidationProgress& progress, const RunOptions& options);

// A checksum of the held-out data and the objective. Losses are comparable only if it is equal.
std::string validation_fingerprint(const Dataset& held_out, const ObjectiveOptions& objective);

// Records the loss of `step`, and returns whether it is the best so far.
bool add_held_out_loss(ValidationProgress& progress, int64_t step, double loss);

}  // namespace zerotrain
