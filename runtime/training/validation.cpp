#include "runtime/training/validation.h"

#include <cmath>

#include "checkpoint/saving/checkpoint_folder.h"
#include "core/checksum.h"

namespace zerotrain {

ValidationRules::ValidationRules(RunConfig& config, int64_t total_steps)
    : keeps_best(*config.keep_best),
      patience(config.patience.if_given()),
      metric(HeldOutMetric::of(config)) {
  constexpr int64_t kDefaultEvaluations = 10;
  const bool is_needed = keeps_best || patience;
  if (is_needed && config.save_steps.given()) config.eval_steps.decide(*config.save_steps);
  every = config.eval_steps.if_given();
  // The default interval stays out of the config, so that it adapts if a resumed run is made
  // longer.
  if (is_needed && !every) every = std::max<int64_t>(total_steps / kDefaultEvaluations, 1);
}

void check_validation_flags(const RunConfig& config) {
  if (config.eval_data.given())
    return config.eval_split.refuse("--eval-data is held out already. Give one of the two");
  if (config.eval_split.given()) return;
  constexpr std::string_view kNeed = "it needs --eval-data or --eval-split";
  refuse_all(kNeed, config.eval_steps, config.patience);
  if (*config.keep_best) config.keep_best.reject(kNeed);
}

Path best_checkpoint(const ValidationProgress& progress, const RunOptions& options) {
  return checkpoint_path(
      progress.best_folder.empty() ? options.checkpoints() : Path(progress.best_folder),
      progress.best_step);
}

void resume_validation(DataProgress& start, RunConfig& config, const Checkpoint& checkpoint,
                       const RunOptions& options, const std::optional<std::string>& fingerprint,
                       Job& job, Log& log) {
  const DataProgress& saved = checkpoint.manifest().data;
  if (options.resumes_in_place()) start.former_bests = saved.former_bests;
  if (!saved.validation) return;
  ValidationProgress progress = *saved.validation;
  if (progress.best_folder.empty() && !options.resumes_in_place())
    progress.best_folder = canonical(checkpoint.folder()).parent_path();
  const Path best = best_checkpoint(progress, options);
  const bool was_kept = progress.keeps_best && progress.best_step > 0;
  if (progress.keeps_best && fingerprint && !config.keep_best.given()) {
    log.note("going on with --keep-best, as the checkpoint's run did");
    config.keep_best.set(true);
  }
  progress.keeps_best = *config.keep_best;
  if (was_kept && (progress.fingerprint != fingerprint || !progress.keeps_best)) {
    log.warning(formatted(
        "the best checkpoint so far stays in {}, but this run will export another", best.string()));
    if (progress.best_folder.empty()) start.former_bests.push_back(progress.best_step);
  }
  if (progress.fingerprint != fingerprint) {
    if (fingerprint)
      log.note(
          "the held-out data or the objective has changed, so earlier held-out losses do not "
          "count");
    return;
  }
  if (progress.keeps_best && progress.best_step > 0 &&
      job.exchange(Checkpoint::is_at(best) ? "there" : "").front().empty()) {
    log.warning(
        formatted("step {} had the {} held-out {}, but {} is not there. --keep-best chooses "
                  "among the steps to come",
                  progress.best_step, HeldOutMetric::of(config).best,
                  HeldOutMetric::of(config).name, best.string()));
    progress.best_step = progress.since_best = 0;
  }
  start.validation = progress;
}

std::string validation_fingerprint(const Dataset& held_out, const ObjectiveOptions& objective) {
  return Checksum().add(held_out.fingerprint()).add(objective.fingerprint()).hex();
}

bool add_held_out_loss(ValidationProgress& progress, int64_t step, double loss) {
  ++progress.since_best;
  if (!std::isfinite(loss) || (progress.best_step > 0 && loss >= progress.best_loss)) return false;
  std::tie(progress.best_step, progress.best_loss, progress.since_best) = std::tuple(step, loss, 0);
  progress.best_folder.clear();
  return true;
}

}  // namespace zerotrain
