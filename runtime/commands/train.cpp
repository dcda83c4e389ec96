#include "runtime/commands/commands.h"
#include "runtime/launch/agreement.h"
#include "runtime/training/deepspeed_settings.h"
#include "runtime/training/resume.h"
#include "runtime/training/training_run.h"

namespace zerotrain {
namespace {

void check_inputs_are_named(const RunConfig& config) {
  config.model.require();
  config.data.require();
  check_validation_flags(config);
}

}  // namespace

TrainingOutcome train(const RunConfig& given, const Rewards& rewards, Job& job,
                      Observer& observer) {
  if (!given.resume.given()) check_inputs_are_named(given);
  given.output.require();
  given.check_flags(command::kTrain);
  const RunOptions options(given);
  // The folder is checked and locked before any download, which may take long.
  std::optional<OutputFolder> folder;
  if (job.rank() == 0)
    folder.emplace(options.output, OutputFolder::Permission{
                                       options.overwrite, options.resumes_in_place(), given.file});
  check_shared_folder(options.output, job);
  const std::optional<Checkpoint> checkpoint =
      options.resume ? choose_checkpoint(*options.resume, options.checkpoints(), job, observer)
                     : std::nullopt;
  if (const auto result = checkpoint
                              ? std::nullopt
                              : export_of_finished_run(given, folder ? &*folder : nullptr, job)) {
    observer.note("this run is finished");
    return {.result = *result, .output = options.output};
  }
  const std::optional<DeepSpeedCheckpoint> deepspeed =
      checkpoint ? std::nullopt : choose_deepspeed_checkpoint(given, options, job, observer);
  if (checkpoint) check_descends_from_foreign(*checkpoint, options, observer);
  if (deepspeed && folder) check_folder_follows(*deepspeed, options, *folder);
  if (!checkpoint && !(given.model.given() && given.data.given())) {
    throw InputError(
        "{} has no checkpoint to resume from, so --model and --data are required. A finished run "
        "keeps a checkpoint only if it had --save-steps",
        options.output.string());
  }
  const RunConfig config = checkpoint  ? resumed_config(given, *checkpoint, observer)
                           : deepspeed ? resumed_config(given, *deepspeed, observer)
                                       : given;
  if (checkpoint || deepspeed)
    check_same(config.facts_to_agree_on(), job);  // a host may lack a recorded file
  check_inputs_are_named(config);
  TrainingOutcome outcome =
      TrainingRun(config, options, checkpoint, deepspeed ? &*deepspeed : nullptr, rewards,
                  folder ? &*folder : nullptr, job, observer)
          .run();
  outcome.output = options.output;
  return outcome;
}

}  // namespace zerotrain
