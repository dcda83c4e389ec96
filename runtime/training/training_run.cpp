#include "runtime/training/training_run.h"

#include "checkpoint/saving/checkpoint_folder.h"
#include "objectives/grpo_source.h"
#include "runtime/output/trained_model.h"
#include "runtime/training/resume.h"

namespace zerotrain {
namespace {

RunCourse course_of(const TrainingPlan& plan) {
  const auto due = [&](std::optional<int64_t> every) {
    return saves_due(every, plan.steps_done, plan.total_steps);
  };
  const ValidationRules& rules = plan.validation;
  const int64_t steps_left = std::max<int64_t>(plan.total_steps - plan.steps_done, 0);
  const int64_t for_validation = rules.keeps_best ? due(rules.every) : rules.patience ? 1 : 0;
  const std::optional<int64_t> kept = checkpoints_kept(plan.config());
  return {.has_checkpoint = plan.checkpoint.has_value(),
          .steps_done = plan.steps_done,
          .total_steps = plan.total_steps,
          .samples_done = plan.start.nominal_samples.value(),
          .owes_validation = plan.owes_validation(),
          .checkpoint_bytes =
              steps_left > 0 ? checkpoint_bytes_of(plan.description, plan.run.engine.zero) : 0,
          .saves = std::min(steps_left, due(plan.config().save_steps.if_given()) + for_validation),
          .keep_last = kept && rules.keeps_best ? *kept + 1 : kept};
}

// Tensor-parallel ranks repeat some work, which must not count towards the MFU.
Cost cost_of_one_token(const Placement& placement) {
  return cost_of(build_language_model(placement.stored.architecture, {}, placement.memory.tuning),
                 {.tokens = 1});
}

RunFacts facts_of(const TrainingPlan& plan, const std::string& status, const TrainingLoop& loop,
                  const Profiler& profiler) {
  const RunConfig& config = plan.config();
  const Dataset& dataset = plan.data.training;
  const std::optional<StepResult>& last = loop.last_result();
  RunFacts facts{
      formatted("zerotrain: {}", *config.output),
      {{"Status", status},
       {"Run", plan.placement().summary()},
       {"Model", *config.model},
       {"Data", formatted("{}: {} with {}", join(*config.data), counted(dataset.size(), "sample"),
                          counted(dataset.total().tokens, "token"))},
       {"Too long", plan.data.left_out.value_or("nothing was truncated or left out")},
       {"Steps", formatted("{} of {}, each of {}", loop.steps_done(), plan.total_steps,
                           counted(*config.global_batch, "sample"))},
       {"Last loss", last ? formatted("{:.4f}", last->loss) : "none"}},
      config.record(),
      profiler.mean_breakdown(),
      loop.last_completions()};
  if (const auto& validation = loop.validation(); validation && validation->best_step > 0) {
    const HeldOutMetric& metric = plan.validation.metric;
    facts.rows.emplace_back(formatted("Held-out {}", metric.name),
                            formatted("{:.4f} at the start; {} after step {}, {:.4f}",
                                      metric.sign * validation->initial_loss, metric.best,
                                      validation->best_step, metric.sign * validation->best_loss));
  }
  return facts;
}

}  // namespace

TrainingRun::TrainingRun(const RunConfig& config, const RunOptions& options,
                         const std::optional<Checkpoint>& checkpoint,
                         const DeepSpeedCheckpoint* deepspeed, const Rewards& rewards,
                         OutputFolder* folder, Job& job, Observer& observer)
    : options_(options),
      job_(job),
      observer_(observer),
      profiling_(config),
      reporting_(config, options.output),
      builder_(config, job, observer),
      plan_(plan_training(config, options, checkpoint, deepspeed, builder_)),
      sources_(plan_, rewards, options.checkpoints(), builder_),
      output_(options, reporting_, folder, plan_.run,
              exported_part(plan_.description, plan_.placement(),
                            plan_.data.training.most_tokens_in(1)),
              course_of(plan_), job, observer) {
  job.enter("during the load");
  // `check` is collective, so once it returns, no rank has found fault with the input.
  completion_ = output_.check(profiling_.trace);
}

TrainingOutcome TrainingRun::run() {
  if (completion_ != RunOutput::Completion::kUnfinished) return complete_finished_run();
  announce(plan_, options_, observer_);
  if (job_.rank() == 0) protect_checkpoints_in_use();
  const StopCheck stops = stop_check(job_, observer_);
  if (!sources_.reference().score_with_its_own_engine(stops)) stop_before_training();
  const std::unique_ptr<EngineCore> engine = start_engine();
  if (!sources_.reference().score_with(*engine, stops)) stop_before_training();
  sources_.start(*engine);
  reserve_.emplace(output_.disk_needs(), *plan_.config().no_fit_check, job_, observer_);
  TrainingLoop loop(plan_, sources_, output_, *engine, *reserve_, job_, observer_);
  output_.begin();
  job_.barrier();
  if (!loop.evaluate_at_start()) stop_before_training();

  Profiler profiler(profiling_, cost_of_one_token(plan_.placement()), plan_.run.engine.zero.dtype,
                    builder_.device(), job_, observer_);
  observer_.training_started(plan_.steps_done + 1, plan_.total_steps,
                             plan_.config().steps_per_print.value_or(0));
  try {
    return train_and_export(loop, profiler, *engine);
  } catch (const std::exception& error) {
    write_report("failed: " + job_.fail(error).message, loop, profiler);
    throw;
  }
}

TrainingOutcome TrainingRun::train_and_export(TrainingLoop& loop, Profiler& profiler,
                                              EngineCore& engine) {
  const TrainingLoop::End end = loop.run(profiler);
  if (end == TrainingLoop::End::kStopped) {
    write_report("stopped on request", loop, profiler);
    output_.finish_tracking("stopped");
    return {.finished = false,
            .result = checkpoint_path(options_.checkpoints(), loop.steps_done())};
  }
  if (end == TrainingLoop::End::kStoppedWithoutCheckpoint && !options_.exports)
    throw Interrupted("stopped on request. The disk has no space for a checkpoint");
  if (const std::optional<std::string> obstacle = output_.obstacle_to_export()) {
    loop.save_the_work();
    throw InputError("{}. --resume auto then writes the export", *obstacle);
  }
  if (end == TrainingLoop::End::kFinished) go_back_to_the_best(loop.validation(), engine);
  TrainingOutcome outcome = write_export(engine);
  if (end == TrainingLoop::End::kStoppedWithoutCheckpoint) {
    throw Interrupted(
        "stopped on request. The disk has no space for a checkpoint, so only the weights of step "
        "{} "
        "are saved, in {}",
        loop.steps_done(), output_.export_folder().string());
  }
  output_.remove_recovery_files();
  write_report("finished", loop, profiler);
  output_.finish_tracking("finished");
  return outcome;
}

std::unique_ptr<EngineCore> TrainingRun::start_engine() const {
  if (plan_.deepspeed != nullptr) {
    return builder_.start_with(
        plan_.run, [&](EngineCore& engine) { plan_.deepspeed_state.load(plan_.run, engine); });
  }
  return builder_.start(plan_.run, plan_.checkpoint ? &*plan_.checkpoint : nullptr);
}

// Another run's --keep-last must not take this one's base, reference or best checkpoint.
void TrainingRun::protect_checkpoints_in_use() const {
  std::vector<std::string> folders = {plan_.config().reference.value_or(""),
                                      plan_.config().teacher.value_or("")};
  if (plan_.placement().objective.has_kl_term() ||
      std::ranges::any_of(plan_.description.tensors, &ExportedTensor::frozen))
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

void TrainingRun::stop_before_training() {
  release_reserve();
  const bool has_scores = sources_.reference().save_scores();
  output_.finish_tracking("stopped");
  job_.barrier();
  throw Interrupted(
      "stopped on request before step {}{}", plan_.steps_done + 1,
      has_scores ? ". The same command goes on from the reference's scores so far" : "");
}

void TrainingRun::go_back_to_the_best(const std::optional<ValidationProgress>& validation,
                                      EngineCore& engine) {
  if (!plan_.validation.keeps_best || !options_.exports || !validation ||
      validation->best_step == 0)
    return;
  const int64_t step = validation->best_step;
  const HeldOutMetric& metric = plan_.validation.metric;
  observer_.note(formatted("step {} has the {} held-out {}, {:.4f}, and is the one exported", step,
                           metric.best, metric.name, metric.sign * validation->best_loss));
  if (validation->best_loss >= validation->initial_loss)
    observer_.warning(
        formatted("the starting model was no worse, at {:.4f}. Try a lower learning rate",
                  metric.sign * validation->initial_loss));
  if (step == engine.progress().step) return;
  // Only the weights are read, since people delete a checkpoint's optimizer state to free disk
  // space.
  const Path best = best_checkpoint(*validation, options_);
  load_checkpoint(verified_checkpoint(best, job_, StateKind::kWeights), plan_.run, engine,
                  StateKind::kWeights);
}

TrainingOutcome TrainingRun::complete_finished_run() {
  observer_.note(formatted("this run is finished, after {}{}",
                           counted(std::max(plan_.steps_done, plan_.total_steps), "step"),
                           plan_.has_given_up() ? ". A higher --patience goes on with it"
                           : plan_.checkpoint   ? ". More --epochs or --max-steps go on with it"
                                                : ""));
  if (completion_ == RunOutput::Completion::kExported) {
    // A run that ends at its checkpoint keeps that checkpoint, to go on from.
    if (plan_.steps_done < plan_.total_steps) output_.remove_recovery_files();
    return {.result = output_.export_folder()};
  }
  check_some_step_counted(plan_.checkpoint.value().manifest().engine);
  check_there_was_a_signal(source_state_of(plan_.checkpoint));
  if (!options_.exports) return {};
  observer_.note("its export is missing or is of an earlier step, and is written now");
  const std::unique_ptr<EngineCore> engine = start_engine();
  go_back_to_the_best(plan_.start.validation, *engine);
  return write_export(*engine);
}

TrainingOutcome TrainingRun::write_export(EngineCore& engine) {
  output_.write_export(engine, [&] { release_reserve(); });
  return {.result = options_.exports ? output_.export_folder() : Path()};
}

void TrainingRun::write_report(const std::string& status, const TrainingLoop& loop,
                               const Profiler& profiler) {
  release_reserve();
  output_.write_report(facts_of(plan_, status, loop, profiler));
}

void TrainingRun::release_reserve() {
  if (reserve_) reserve_->release();
}

}  // namespace zerotrain
