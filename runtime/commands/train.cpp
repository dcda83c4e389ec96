#include "checkpoint/checkpoint_folder.h"
#include "runtime/commands/commands.h"
#include "runtime/config/inheritance.h"
#include "runtime/launch/agreement.h"
#include "runtime/monitor/monitors.h"
#include "runtime/monitor/report.h"
#include "runtime/monitor/trackers.h"
#include "runtime/run/resume.h"
#include "runtime/run/run_files.h"
#include "runtime/run/trained_model.h"
#include "runtime/run/training_loop.h"

namespace zerotrain {
namespace {

// The constructor checks all input and changes nothing. Only rank 0 has an `output`.
class Training {
 public:
  Training(const RunConfig& config, const RunOptions& options,
           const std::optional<Checkpoint>& checkpoint, OutputFolder* output, Job& job,
           Observer& observer)
      : options_(options),
        output_(output),
        job_(job),
        observer_(observer),
        profiling_(config),
        monitoring_(config, options.output),
        tracking_(config),
        steps_per_print_(config.steps_per_print.value_or(0)),
        assembly_(config, job, observer),
        plan_(plan_training(config, options, checkpoint, assembly_)),
        scores_(plan_, options.checkpoints(), assembly_),
        places_(options.output, plan_.placement().lora().has_value()),
        exported_(exported_part(plan_.description, plan_.placement(),
                                plan_.data.training.most_tokens_in(1))),
        inputs_(plan_.placement().inputs()) {
    job.enter("during the load");
    // With this, no rank has found fault with the input.
    stage_ = static_cast<Stage>(
        job.exchange({output_ != nullptr ? static_cast<char>(check_output()) : ' '})[0][0]);
  }

  TrainingOutcome run() {
    if (stage_ != Stage::kUnfinished) return complete_finished_run();
    announce(plan_, options_, observer_);
    if (output_ != nullptr) protect_checkpoints_in_use();
    const StopCheck stops = stop_check(job_, observer_);
    if (!scores_.reference.score_with_its_own_engine(stops)) stop_before_training();
    const std::unique_ptr<EngineCore> engine = start_engine();
    if (!scores_.reference.score_with(*engine, stops)) stop_before_training();
    reserve_.emplace(disk_needs(), *plan_.config().no_fit_check, job_, observer_);
    TrainingLoop loop(plan_, scores_, options_.checkpoints(), *engine, *reserve_, metrics_sink(),
                      job_, observer_);
    if (output_ != nullptr) begin_output();
    job_.barrier();
    if (!loop.score_the_start()) stop_before_training();

    Profiler profiler(profiling_, plan_.placement().stored.architecture, plan_.placement().model,
                      plan_.run.engine.zero.dtype, assembly_.device(), job_, observer_);
    observer_.training_started(plan_.steps_done + 1, plan_.total_steps, steps_per_print_);
    try {
      const TrainingLoop::End end = loop.run(profiler);
      if (end == TrainingLoop::End::kStopped) {
        write_report("stopped on request", loop, profiler);
        if (trackers_) trackers_->finish("stopped");
        return {.finished = false,
                .result = checkpoint_path(options_.checkpoints(), loop.steps_done())};
      }
      if (end == TrainingLoop::End::kStoppedWithoutRoom && !options_.exports)
        throw Interrupted("stopped on request. The disk has no room for a checkpoint");
      check_export_again(loop);
      if (end == TrainingLoop::End::kFinished) go_back_to_the_best(loop.validation(), *engine);
      TrainingOutcome outcome = hand_back(*engine);
      if (end == TrainingLoop::End::kStoppedWithoutRoom) {
        throw Interrupted(
            "stopped on request. The disk has no room for a checkpoint, so only the weights of "
            "step "
            "{} are saved, in {}",
            loop.steps_done(), places_.own.string());
      }
      remove_what_the_export_replaces();
      write_report("finished", loop, profiler);
      if (trackers_) trackers_->finish("finished");
      return outcome;
    } catch (const std::exception& error) {
      write_report("failed: " + job_.fail(error).message, loop, profiler);
      throw;
    }
  }

 private:
  enum class Stage : char { kUnfinished = 'u', kFinished = 'f', kExported = 'e' };

  int64_t last_step() const { return std::max(plan_.steps_done, plan_.total_steps); }
  int64_t own_steps() const { return options_.resumes_in_place() ? plan_.steps_done : 0; }

  std::unique_ptr<EngineCore> start_engine() const {
    return assembly_.start(plan_.run, plan_.checkpoint ? &*plan_.checkpoint : nullptr);
  }

  // Another run's --keep-last must not take this one's base, reference or best checkpoint.
  void protect_checkpoints_in_use() const {
    std::vector<std::string> folders = {plan_.config().reference.value_or("")};
    if (std::ranges::any_of(plan_.description.tensors, &ExportedTensor::frozen))
      folders.push_back(plan_.placement().stored.base.name);
    if (const auto& held_out = plan_.start.validation;
        held_out && plan_.validation.keeps_best && !held_out->best_folder.empty())
      folders.push_back(best_checkpoint(*held_out, options_));
    for (const std::string& folder : folders) {
      try {
        mark_as_needed(folder, options_.output);
      } catch (const Error& error) {
        observer_.warning(formatted("{}. This run needs {}, so keep it", error.what(), folder));
      }
    }
  }

  [[noreturn]] void stop_before_training() {
    make_room();
    const bool has_scores = scores_.reference.save_scores();
    if (trackers_) trackers_->finish("stopped");
    job_.barrier();
    throw Interrupted(
        "stopped on request before step {}{}", plan_.steps_done + 1,
        has_scores ? ". The same command goes on from the reference's scores so far" : "");
  }

  void remove_what_the_export_replaces() const {
    if (output_ != nullptr && options_.exports) remove_recovery_files(options_.checkpoints());
  }

  void go_back_to_the_best(const std::optional<ValidationProgress>& validation,
                           EngineCore& engine) {
    if (!plan_.validation.keeps_best || !options_.exports || !validation ||
        validation->best_step == 0)
      return;
    const int64_t step = validation->best_step;
    observer_.note(
        formatted("step {} has the lowest held-out loss, {:.4f}, and is the one exported", step,
                  validation->best_loss));
    if (validation->best_loss >= validation->initial_loss)
      observer_.warning(
          formatted("the starting model was no worse, at {:.4f}. Try a lower learning rate",
                    validation->initial_loss));
    if (step == engine.progress().step) return;
    // People delete a checkpoint's moments to save room.
    const Path best = best_checkpoint(*validation, options_);
    load_checkpoint(verified_checkpoint(best, job_, StateKind::kWeights), plan_.run, engine,
                    StateKind::kWeights);
  }

  void make_room() {
    if (reserve_) reserve_->release();
  }

  // The step of a finished run's export, which may lie past its last checkpoint.
  std::optional<int64_t> check_earlier_export() const {
    if (!options_.resumes_in_place()) return std::nullopt;
    const std::optional<int64_t> step = output_->step_of_export(places_.own);
    if (options_.resume != "auto" || options_.overwrite)
      return step == plan_.steps_done ? step : std::nullopt;
    if (step > last_step()) {
      throw InputError(
          "{} is from step {}, and this run would end at step {} and replace it. Raise --epochs or "
          "--max-steps, choose another --output, or add --overwrite",
          places_.own.string(), *step, last_step());
    }
    if (!plan_.checkpoint && output_->holds_export() && step != last_step()) {
      throw InputError(
          "{} holds an earlier run, with no checkpoint to go on from. Give its export as the "
          "--model of a run in another --output, or replace it with --overwrite",
          options_.output.string());
    }
    // With --save-steps the run had a last checkpoint, and going back replaces one that was lost.
    if (plan_.checkpoint && step > plan_.steps_done && step != last_step() &&
        !leaves_of(output_->earlier_config()).contains(plan_.config().save_steps.key())) {
      throw InputError(
          "{} is from step {}, and this run would go back to the checkpoint of step {} and replace "
          "it. "
          "Give the export as the --model of a run in another --output, or add --overwrite",
          places_.own.string(), *step, plan_.steps_done);
    }
    return step;
  }

  Stage check_output() const {
    // One that was passed over as damaged is made again.
    const bool from_newest =
        options_.resumes_in_place() &&
        (!plan_.checkpoint ||
         list_checkpoints(options_.checkpoints()).rbegin()->first == plan_.steps_done);
    const bool exported = check_earlier_export() == last_step() && from_newest;
    const bool finished = exported || (from_newest && plan_.checkpoint &&
                                       plan_.steps_done == last_step() && !plan_.owes_validation());
    if (const Json record = output_->earlier_config(); finished && !record.is_null())
      plan_.config().check_nothing_changes(record, exported, plan_.checkpoint.has_value());
    if (exported) return Stage::kExported;
    check_export(options_, places_, exported_, inputs_);
    check_other_outputs(options_, *output_, own_steps(), profiling_.trace, inputs_);
    if (const auto shortage = disk_needs().shortage(); shortage && !*plan_.config().no_fit_check)
      throw CapacityError("{}. --no-fit-check tries anyway", *shortage);
    return finished ? Stage::kFinished : Stage::kUnfinished;
  }

  DiskNeeds disk_needs() const {
    const auto saved = list_checkpoints(options_.checkpoints());
    const auto due = [&](std::optional<int64_t> every) {
      return saves_due(every, plan_.steps_done, plan_.total_steps);
    };
    const ValidationRules& rules = plan_.validation;
    const std::optional<int64_t> kept = checkpoints_kept(plan_.config());
    return {.export_folder = places_.own,
            .export_bytes = options_.exports ? exported_.stored_bytes() : 0,
            .checkpoints = options_.checkpoints(),
            .checkpoint_bytes = plan_.steps_done < plan_.total_steps
                                    ? checkpoint_bytes_of(plan_.description, plan_.run.engine.zero)
                                    : 0,
            .saves = std::min(
                std::max<int64_t>(plan_.total_steps - plan_.steps_done, 0),
                due(plan_.config().save_steps.if_given()) + (rules.keeps_best ? due(rules.every)
                                                             : rules.patience ? 1
                                                                              : 0)),
            .keep_last = kept && rules.keeps_best ? *kept + 1 : kept,
            .existing = std::distance(saved.begin(), saved.upper_bound(own_steps()))};
  }

  TrainingOutcome complete_finished_run() {
    observer_.note(formatted("this run is finished, after {}{}", counted(last_step(), "step"),
                             plan_.has_given_up() ? ". A higher --patience goes on with it"
                             : plan_.checkpoint   ? ". More --epochs or --max-steps go on with it"
                                                  : ""));
    // A run that was cut short at its checkpoint keeps that, to go on from.
    if (stage_ == Stage::kExported) {
      if (plan_.steps_done < plan_.total_steps) remove_what_the_export_replaces();
      return {.result = places_.own};
    }
    check_some_step_counted(plan_.checkpoint.value().manifest().engine);
    if (!options_.exports) return {};
    observer_.note("its export is missing or is of an earlier step, and is written now");
    const std::unique_ptr<EngineCore> engine = start_engine();
    go_back_to_the_best(plan_.start.validation, *engine);
    return hand_back(*engine);
  }

  void begin_output() {
    // A step whose validation is owed is logged again, with that.
    const int64_t owed = plan_.owes_validation() ? 1 : 0;
    const bool continues = own_steps() > 0;
    const int64_t steps_logged = continues ? own_steps() - owed : 0;
    using enum Monitors::Earlier;
    monitors_.emplace(monitoring_, plan_.start.nominal_samples.value() - owed,
                      continues                      ? kContinued
                      : output_->holds_earlier_run() ? kReplaced
                                                     : kNone,
                      observer_);
    prepare_checkpoint_folder(options_.checkpoints(), own_steps(), observer_);
    output_->begin(plan_.config().record(), steps_logged, inputs_);
    mark_output_as_own(job_);
    trackers_.emplace(tracking_,
                      TrackedRun{options_.output, plan_.config().record(),
                                 continues ? std::optional(steps_logged) : std::nullopt},
                      observer_);
  }

  MetricsSink metrics_sink() {
    if (output_ == nullptr) return {[](const Json& /*metrics*/, int64_t /*samples*/) {}, [] {}};
    return {[this](const Json& metrics, int64_t samples) {
              output_->add_metrics(metrics, observer_);
              monitors_->add(metrics, samples);
            },
            [this] { output_->flush_metrics(observer_); }};
  }

  // A file may have been put in its way while the run trained.
  void check_export_again(TrainingLoop& loop) {
    std::string obstacle;
    try {
      if (output_ != nullptr) check_export(options_, places_, exported_, inputs_);
    } catch (const InputError& error) {
      obstacle = error.what();
    }
    obstacle = job_.exchange(obstacle).front();
    if (obstacle.empty()) return;
    loop.save_the_work();
    throw InputError("{}. --resume auto then writes the export", obstacle);
  }

  TrainingOutcome hand_back(EngineCore& engine) {
    if (options_.exports) {
      exported_.history =
          job_.exchange(output_ != nullptr ? output_->history(last_step()) : "").front();
      export_trained_model(
          exported_, plan_.run, engine, job_, places_.own, observer_, [&] { make_room(); },
          [&] { return observer_.stop_requests() > 0; });
    }
    if (output_ != nullptr) remove_earlier_exports(options_, places_);
    return {.result = options_.exports ? places_.own : Path()};
  }

  // The run has its result already, or its own error.
  void write_report(const std::string& status, const TrainingLoop& loop, const Profiler& profiler) {
    if (output_ == nullptr) return;
    make_room();
    const RunConfig& config = plan_.config();
    const Dataset& dataset = plan_.data.training;
    const std::optional<StepResult>& last = loop.last_result();
    RunFacts facts{
        formatted("zerotrain: {}", options_.output.string()),
        {{"Status", status},
         {"Run", plan_.placement().summary()},
         {"Model", *config.model},
         {"Data", formatted("{}: {} with {}", join(*config.data), counted(dataset.size(), "sample"),
                            counted(dataset.total().tokens, "token"))},
         {"Too long", plan_.data.left_out.value_or("nothing was cut or left out")},
         {"Steps", formatted("{} of {}, each of {}", loop.steps_done(), plan_.total_steps,
                             counted(*config.global_batch, "sample"))},
         {"Last loss", last ? formatted("{:.4f}", last->loss) : "none"}},
        config.record(),
        profiler.mean_breakdown()};
    if (const auto& validation = loop.validation(); validation && validation->best_step > 0) {
      facts.rows.emplace_back(
          "Held-out loss",
          formatted("{:.4f} at the start; lowest after step {}, {:.4f}", validation->initial_loss,
                    validation->best_step, validation->best_loss));
    }
    try {
      output_->write_report(facts);
    } catch (const Error& error) {
      observer_.warning(formatted("there is no report: {}", error.what()));
    }
  }

  const RunOptions& options_;
  OutputFolder* output_;
  Job& job_;
  Observer& observer_;
  ProfilerOptions profiling_;
  MonitorOptions monitoring_;
  TrackerOptions tracking_;
  int64_t steps_per_print_;
  Assembly assembly_;
  TrainingPlan plan_;
  TrainingScores scores_;
  ExportPlaces places_;
  ModelDescription exported_;
  Inputs inputs_;
  Stage stage_ = Stage::kUnfinished;
  std::optional<DiskReserve> reserve_;
  std::optional<Monitors> monitors_;  // these two on rank 0 only
  std::optional<Trackers> trackers_;
};

void check_inputs_are_named(const RunConfig& config) {
  config.model.require();
  config.data.require();
  check_validation_flags(config);
}

// A finished run may have removed its checkpoint, and with it the settings that `--resume auto`
// alone would take. Returns its export. Collective.
std::optional<Path> export_of_finished_run(const RunConfig& given, const OutputFolder* output,
                                           Job& job) {
  const auto asks_for_more = [&](const AnySetting* setting) {
    return given.on_command_line.contains(setting->key()) && changes_results(*setting);
  };
  if (given.model.given() || *given.overwrite || std::ranges::any_of(given.all(), asks_for_more))
    return std::nullopt;
  std::string found;
  for (const Path& place :
       {OutputFolder::model_in(*given.output), OutputFolder::adapter_in(*given.output)}) {
    if (output != nullptr && output->step_of_export(place)) found = place;
  }
  found = job.exchange(found).front();
  return found.empty() ? std::nullopt : std::optional<Path>(found);
}

}  // namespace

TrainingOutcome train(const RunConfig& given, Job& job, Observer& observer) {
  if (!given.resume.given()) check_inputs_are_named(given);
  given.output.require();
  given.check_flags(command::kTrain);
  const RunOptions options(given);
  // Before a download, which may take long.
  std::optional<OutputFolder> output;
  if (job.rank() == 0)
    output.emplace(options.output, OutputFolder::Permission{
                                       options.overwrite, options.resumes_in_place(), given.file});
  check_shared_folder(options.output, job);
  const std::optional<Checkpoint> checkpoint =
      options.resume ? choose_checkpoint(*options.resume, options.checkpoints(), job, observer)
                     : std::nullopt;
  if (const auto result = checkpoint
                              ? std::nullopt
                              : export_of_finished_run(given, output ? &*output : nullptr, job)) {
    observer.note("this run is finished");
    return {.result = *result, .output = options.output};
  }
  const RunConfig config = checkpoint ? resumed_config(given, *checkpoint, observer) : given;
  if (checkpoint) check_same(config.facts_to_agree_on(), job);  // a host may lack a recorded file
  check_inputs_are_named(config);
  TrainingOutcome outcome =
      Training(config, options, checkpoint, output ? &*output : nullptr, job, observer).run();
  outcome.output = options.output;
  return outcome;
}

}  // namespace zerotrain
