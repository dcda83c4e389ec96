#include "runtime/output/run_output.h"

#include "checkpoint/export/model_folder.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "runtime/config/inheritance.h"
#include "runtime/launch/launcher.h"
#include "runtime/output/trained_model.h"

namespace zerotrain {

RunOutput::RunOutput(const RunOptions& options, Reporting reporting, OutputFolder* folder,
                     const RunPlan& plan, ModelDescription exported, const RunCourse& course,
                     Job& job, Observer& observer)
    : options_(options),
      folder_(folder),
      plan_(plan),
      exported_(std::move(exported)),
      course_(course),
      job_(job),
      observer_(observer),
      export_folder_(OutputFolder::export_in(options.output, plan.placement.lora().has_value())),
      inputs_(plan.placement.inputs()),
      reporting_(std::move(reporting)) {}

DiskNeeds RunOutput::disk_needs() const {
  const auto saved = list_checkpoints(options_.checkpoints());
  return {.export_folder = export_folder_,
          .export_bytes = options_.exports ? exported_.stored_bytes() : 0,
          .checkpoints = options_.checkpoints(),
          .checkpoint_bytes = course_.checkpoint_bytes,
          .saves = course_.saves,
          .keep_last = course_.keep_last,
          .existing = std::distance(saved.begin(), saved.upper_bound(own_steps()))};
}

// The exports in the folder that the run's own export will not overwrite.
std::vector<Path> RunOutput::earlier_exports() const {
  std::vector<Path> folders;
  if (options_.overwrite && !options_.exports) folders.push_back(export_folder_);
  const Path of_other_kind = OutputFolder::export_in(options_.output, !plan_.placement.lora());
  if (std::error_code missing; !equivalent(export_folder_, of_other_kind, missing))
    folders.push_back(of_other_kind);
  return folders;
}

RunOutput::Completion RunOutput::check(const std::optional<Path>& trace) const {
  const char own = folder_ != nullptr ? static_cast<char>(check_folder(trace)) : ' ';
  return static_cast<Completion>(job_.exchange({own}).front().front());
}

RunOutput::Completion RunOutput::check_folder(const std::optional<Path>& trace) const {
  // If a newer checkpoint was skipped as damaged, the run is not finished: it writes that one
  // again.
  const bool from_newest =
      options_.resumes_in_place() &&
      (!course_.has_checkpoint ||
       list_checkpoints(options_.checkpoints()).rbegin()->first == course_.steps_done);
  const bool exported = check_earlier_export() == course_.last_step() && from_newest;
  const bool trained =
      exported || (from_newest && course_.has_checkpoint &&
                   course_.steps_done == course_.last_step() && !course_.owes_validation);
  if (const Json record = folder_->earlier_config(); trained && !record.is_null())
    config().check_nothing_changes(record, exported, course_.has_checkpoint);
  if (exported) return Completion::kExported;
  check_export();
  check_other_files(trace);
  if (const auto shortage = disk_needs().shortage(); shortage && !*config().no_fit_check)
    throw CapacityError("{}. --no-fit-check tries anyway", *shortage);
  return trained ? Completion::kTrained : Completion::kUnfinished;
}

// Returns the step of a finished run's export, which may lie past its last checkpoint.
std::optional<int64_t> RunOutput::check_earlier_export() const {
  if (!options_.resumes_in_place()) return std::nullopt;
  const std::optional<int64_t> step = folder_->step_of_export(export_folder_);
  if (options_.resume != "auto" || options_.overwrite)
    return step == course_.steps_done ? step : std::nullopt;
  if (step > course_.last_step()) {
    throw InputError(
        "{} is from step {}, and this run would end at step {} and replace it. Raise --epochs or "
        "--max-steps, choose another --output, or add --overwrite",
        export_folder_.string(), *step, course_.last_step());
  }
  if (!course_.has_checkpoint && folder_->holds_export() && step != course_.last_step()) {
    throw InputError(
        "{} holds an earlier run, with no checkpoint to go on from. Give its export as the "
        "--model of a run in another --output, or replace it with --overwrite",
        options_.output.string());
  }
  // A run with --save-steps saved its last step, so that checkpoint was lost, and training may go
  // back to make it again.
  if (course_.has_checkpoint && step > course_.steps_done && step != course_.last_step() &&
      !leaves_of(folder_->earlier_config()).contains(config().save_steps.key())) {
    throw InputError(
        "{} is from step {}, and this run would go back to the checkpoint of step {} and replace "
        "it. Give the export as the --model of a run in another --output, or add --overwrite",
        export_folder_.string(), *step, course_.steps_done);
  }
  return step;
}

void RunOutput::check_export() const {
  if (options_.exports) ModelFolder(export_folder_).check_replacement(exported_, inputs_);
  for (const Path& folder : earlier_exports()) ModelFolder(folder).check_removal(inputs_);
}

void RunOutput::check_other_files(const std::optional<Path>& trace) const {
  constexpr std::string_view kRemedy = "choose another --output";
  const Path checkpoints = options_.checkpoints();
  inputs_.refuse_to_replace(OutputFolder::metrics_in(options_.output), kRemedy);
  inputs_.refuse_to_replace(OutputFolder::completions_in(options_.output), kRemedy);
  if (*config().log_completions) folder_->check_completions();
  if (exists(symlink_status(checkpoints)) && !is_directory(checkpoints))
    throw InputError("{} is not a folder; move it, or {}", checkpoints.string(), kRemedy);
  for (const auto& [step, folder] : list_checkpoints(checkpoints)) {
    if (step > own_steps()) inputs_.refuse_to_replace(folder, kRemedy);
  }
  if (!trace) return;
  inputs_.refuse_to_replace(*trace, "name another --trace");
  if (folder_->is_own_place(*trace))
    throw InputError("--trace {} is among the files that the run itself writes; name another file",
                     trace->string());
  if (is_regular_file(*trace) && !is_trace(*trace))
    throw InputError("--trace {} would replace a file that no run wrote; name another",
                     trace->string());
}

std::optional<std::string> RunOutput::obstacle_to_export() const {
  std::string obstacle;
  try {
    if (folder_ != nullptr) check_export();
  } catch (const InputError& error) {
    obstacle = error.what();
  }
  obstacle = job_.exchange(obstacle).front();
  return obstacle.empty() ? std::nullopt : std::optional(obstacle);
}

void RunOutput::begin() {
  if (folder_ == nullptr) return;
  // A step whose validation was interrupted is logged again, together with that validation.
  const int64_t owed = course_.owes_validation ? 1 : 0;
  const bool continues = own_steps() > 0;
  const int64_t steps_logged = continues ? own_steps() - owed : 0;
  // DeepSpeed's monitors write tables of the same names, which must keep its steps.
  const bool follows_deepspeed = !course_.has_checkpoint && course_.steps_done > 0;
  using enum Monitors::Earlier;
  const Monitors::Earlier of_earlier_run = follows_deepspeed ? kContinued : kReplaced;
  monitors_.emplace(reporting_.monitors, course_.samples_done - owed,
                    continues                      ? kContinued
                    : folder_->holds_earlier_run() ? of_earlier_run
                                                   : kNone,
                    observer_);
  prepare_checkpoint_folder(options_.checkpoints(), own_steps(), observer_);
  folder_->begin(config().record(), steps_logged, inputs_);
  folder_->begin_completions(*config().log_completions, own_steps());
  mark_output_as_own(job_);
  trackers_.emplace(reporting_.trackers,
                    TrackedRun{options_.output, config().record(),
                               continues ? std::optional(steps_logged) : std::nullopt},
                    observer_);
}

void RunOutput::add_metrics(const Json& metrics, int64_t samples) {
  if (folder_ == nullptr) return;
  folder_->add_metrics(metrics, observer_);
  monitors_.value().add(metrics, samples);
}

void RunOutput::add_completions(std::span<const Json> lines) {
  if (folder_ != nullptr) folder_->add_completions(lines);
}

void RunOutput::flush_metrics() {
  if (folder_ != nullptr) folder_->flush_metrics(observer_);
}

void RunOutput::write_export(EngineCore& engine, const std::function<void()>& free_disk_space) {
  if (options_.exports) {
    exported_.history =
        job_.exchange(folder_ != nullptr ? folder_->history(course_.last_step()) : "").front();
    export_trained_model(exported_, plan_, engine, job_, export_folder_, observer_, free_disk_space,
                         [&] { return observer_.stop_requests() > 0; });
  }
  if (folder_ == nullptr) return;
  for (const Path& folder : earlier_exports()) ModelFolder(folder).remove_model();
}

void RunOutput::remove_recovery_files() const {
  if (folder_ != nullptr && options_.exports)
    zerotrain::remove_recovery_files(options_.checkpoints());
}

void RunOutput::write_report(const RunFacts& facts) const {
  try {
    if (folder_ != nullptr) folder_->write_report(facts);
  } catch (const Error& error) {
    observer_.warning(formatted("there is no report: {}", error.what()));
  }
}

void RunOutput::finish_tracking(std::string_view ending) {
  if (trackers_) trackers_->finish(ending);
}

std::optional<Path> export_of_finished_run(const RunConfig& given, const OutputFolder* folder,
                                           Job& job) {
  const auto asks_for_more = [&](const AnySetting* setting) {
    return given.on_command_line.contains(setting->key()) && changes_results(*setting);
  };
  if (given.model.given() || *given.overwrite || std::ranges::any_of(given.all(), asks_for_more))
    return std::nullopt;
  std::string found;
  for (const Path& place :
       {OutputFolder::model_in(*given.output), OutputFolder::adapter_in(*given.output)}) {
    if (folder != nullptr && folder->step_of_export(place)) found = place;
  }
  found = job.exchange(found).front();
  return found.empty() ? std::nullopt : std::optional<Path>(found);
}

}  // namespace zerotrain
