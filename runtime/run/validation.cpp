#include "runtime/run/validation.h"

#include <cmath>

#include "checkpoint/checkpoint_folder.h"
#include "core/checksum.h"

namespace zerotrain {

ValidationRules::ValidationRules(RunConfig& config, int64_t total_steps)
    : keeps_best(*config.keep_best), patience(config.patience.if_given()) {
  constexpr int64_t kUsualScorings = 10;
  if (keeps_best || patience)
    config.eval_steps.decide(
        config.save_steps.value_or(std::max<int64_t>(total_steps / kUsualScorings, 1)));
  every = config.eval_steps.if_given();
}

void check_validation_flags(const RunConfig& config) {
  if (config.eval_data.given())
    return config.eval_split.refuse("--eval-data is held out already. Give one of the two");
  if (config.eval_split.given()) return;
  constexpr std::string_view kNeed = "it needs --eval-data or --eval-split";
  refuse_all(kNeed, config.eval_steps, config.patience);
  if (*config.keep_best) config.keep_best.reject(kNeed);
}

std::optional<ValidationProgress> resumed_validation(const Checkpoint& checkpoint,
                                                     const std::string& fingerprint,
                                                     bool keeps_best, Job& job, Log& log) {
  std::optional<ValidationProgress> progress = checkpoint.manifest().data.validation;
  if (!progress) return progress;
  if (progress->fingerprint != fingerprint) {
    log.note(
        "the held-out data or the objective has changed, so earlier held-out losses do not count");
    return std::nullopt;
  }
  const Path best =
      checkpoint_path(canonical(checkpoint.folder()).parent_path(), progress->best_step);
  if (keeps_best && progress->best_step > 0 &&
      job.exchange(Checkpoint::is_at(best) ? "there" : "").front().empty()) {
    log.warning(
        formatted("step {} had the lowest held-out loss, but {} is not there. --keep-best chooses "
                  "among the steps to come",
                  progress->best_step, best.string()));
    progress->best_step = progress->since_best = 0;
  }
  return progress;
}

std::string validation_fingerprint(const Dataset& held_out,
                                   const std::optional<Preference>& preference) {
  const Json objective =
      preference ? Json{preference->objective, preference->beta, preference->margin} : Json();
  return Checksum().add(held_out.fingerprint()).add(objective.dump()).hex();
}

bool add_held_out_loss(ValidationProgress& progress, int64_t step, double loss) {
  ++progress.since_best;
  if (!std::isfinite(loss) || (progress.best_step > 0 && loss >= progress.best_loss)) return false;
  std::tie(progress.best_step, progress.best_loss, progress.since_best) = std::tuple(step, loss, 0);
  return true;
}

}  // namespace zerotrain
