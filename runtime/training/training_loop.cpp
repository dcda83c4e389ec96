#include "runtime/training/training_loop.h"

#include <cmath>

#include "checkpoint/saving/checkpoint_folder.h"
#include "models/metric_accumulators.h"
#include "objectives/grpo_source.h"
#include "runtime/monitor/step_metrics.h"
#include "runtime/output/trained_model.h"

namespace zerotrain {
namespace {

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

}  // namespace

StopCheck stop_check(Job& job, Observer& observer) {
  return [&] {
    return !std::ranges::max(job.exchange(observer.stop_requests() > 0 ? "stop" : "")).empty();
  };
}

std::optional<int64_t> checkpoints_kept(const RunConfig& config) {
  if (config.keep_last.given() || config.save_steps.given() || !*config.keep_best)
    return config.keep_last.if_given();
  return 1;
}

TrainingLoop::TrainingLoop(const TrainingPlan& plan, RunSources& sources, RunOutput& output,
                           EngineCore& engine, DiskReserve& reserve, Job& job, Observer& observer)
    : plan_(plan),
      training_(sources.training()),
      held_out_(sources.held_out()),
      output_(output),
      checkpoints_(output.options().checkpoints()),
      engine_(engine),
      reserve_(reserve),
      job_(job),
      observer_(observer),
      save_steps_(plan.config().save_steps.if_given()),
      automatic_saves_(plan.config(), job),
      writer_(job, engine.memory_tracker(),
              {.folder = checkpoints_,
               .keep_last = checkpoints_kept(plan.config()),
               .own_files = job.rank() == 0 ? sources.reference().files() : ModelFiles(),
               .free_disk_space = [&reserve] { reserve.release_for_checkpoint(); },
               .when_written = [&reserve] { reserve.checkpoint_is_written(); },
               .is_asked_to_stop = [&observer] { return observer.stop_requests() > 0; },
               .settings = plan.settings},
              observer),
      data_(plan.start),
      steps_done_(plan.steps_done),
      last_step_(plan.total_steps) {
  data_.reference = sources.fingerprint();
}

std::optional<Json> TrainingLoop::held_out_metrics(std::string_view prefix) {
  job_.enter("during the evaluation");
  const std::optional<Metrics> unprefixed =
      held_out_->evaluate(engine_, stop_check(job_, observer_));
  if (!unprefixed) return std::nullopt;
  Json evaluated;
  for (const auto& [name, value] : *unprefixed) evaluated[formatted("{}{}", prefix, name)] = value;
  return evaluated;
}

bool TrainingLoop::evaluate_at_start() {
  if (held_out_ != nullptr && !data_.validation) {
    const std::optional<Json> evaluated = held_out_metrics("initial_eval_");
    if (!evaluated) return false;
    for_next_line_.update(*evaluated);
    const HeldOutMetric& metric = plan_.validation.metric;
    const double value = for_next_line_[formatted("initial_eval_{}", metric.name)];
    data_.validation = {.fingerprint = validation_fingerprint(plan_.data.held_out.value(),
                                                              plan_.placement().objective),
                        .initial_loss = metric.sign * value,
                        .keeps_best = plan_.validation.keeps_best};
    observer_.note(formatted("held-out {} at the start: {:.4f}", metric.name, value));
  }
  if (!plan_.owes_validation()) return true;
  Json metrics = parse_json(std::exchange(data_.unscored_metrics, ""), {kManifestFile});
  if (held_out_ != nullptr && validate(metrics)) {
    const Path folder = canonical(plan_.checkpoint.value().folder()).parent_path();
    if (std::error_code missing; !equivalent(folder, checkpoints_, missing))
      data_.validation.value().best_folder = folder;
  }
  output_.add_metrics(metrics, data_.nominal_samples.value());
  return data_.unscored_metrics.empty();
}

bool TrainingLoop::validate(Json& metrics) {
  ValidationProgress& progress = data_.validation.value();
  data_.unscored_metrics = metrics.dump();
  const std::optional<Json> evaluated = held_out_metrics("eval_");
  if (!evaluated) return false;
  data_.unscored_metrics.clear();
  metrics.update(*evaluated);
  const HeldOutMetric& metric = plan_.validation.metric;
  const std::string name = formatted("eval_{}", metric.name);
  const bool is_best =
      add_held_out_loss(progress, steps_done_, metric.sign * metrics[name].get<double>());
  if (progress.best_step > 0)
    metrics.update(
        {{"best_step", progress.best_step}, {"best_" + name, metric.sign * progress.best_loss}});
  if (plan_.validation.gives_up(progress)) last_step_ = steps_done_;
  return is_best;
}

TrainingLoop::End TrainingLoop::run(Profiler& profiler) {
  std::optional<End> early;
  automatic_saves_.count_from(steps_done_);
  try {
    while (steps_done_ < last_step_ && !early) early = take_step(profiler);
  } catch (const StepAbandoned&) {
    save_the_work();
    throw;
  } catch (const RewardFailed&) {
    save_the_work();
    throw;
  } catch (const CapacityError&) {
    // The weights are as the last step left them. Other ranks would be waiting in a collective.
    if (job_.size() == 1) save_the_work();
    throw;
  }
  profiler.finish();
  finish_saving();
  reserve_.release_unless_the_export_fits_beside();
  output_.flush_metrics();
  const bool exports_the_best = !early && plan_.validation.keeps_best &&
                                data_.validation.value().best_step > 0 &&
                                engine_.progress().updates > 0;
  if (early != End::kStopped && !exports_the_best) check_ended_well();
  if (early != End::kStopped) {
    check_some_step_counted(engine_.progress());
    if (steps_done_ > 0) check_there_was_a_signal(training_.state());
  }
  return early.value_or(End::kFinished);
}

// Returns how the run ends if it must stop early, and otherwise nothing.
std::optional<TrainingLoop::End> TrainingLoop::take_step(Profiler& profiler) {
  job_.enter(formatted("in step {}", steps_done_ + 1));
  const double start = seconds_now();
  const int64_t epoch = data_.position.epoch;
  DataPosition position = data_.position;
  StepBatch batch = training_.next(position);
  const double data_seconds = seconds_now() - start;
  const StepResult result = engine_.step(batch.passes, batch.loss_denominator,
                                         observer_.stop_requests() > 0, batch.complete);
  const double seconds = seconds_now() - start;
  data_.position = position;
  data_.nominal_samples.value() += *plan_.config().global_batch;
  steps_done_ = result.step;
  last_result_ = result;

  Json metrics = metrics_of(result, seconds);
  metrics.update({{"epoch", epoch},
                  {"samples", batch.sample_count},
                  {"tokens", batch.tokens},
                  {"target_tokens", batch.targets},
                  {"tokens_per_s", static_cast<double>(batch.tokens) / seconds}});
  const std::span<const double> accumulators = engine_.accumulators();
  metrics.update(
      Json(read_moe_metrics(plan_.placement().stored.architecture, accumulators, batch.targets)));
  metrics.update(Json(training_.metrics_of(batch, accumulators)));
  metrics.update(Json(batch.metrics));
  if (!batch.metrics.empty()) metrics["training_s"] = seconds - data_seconds;
  if (!batch.completions.empty()) {
    last_completions_ = std::move(batch.completions);
    for (Json& line : last_completions_) line["step"] = steps_done_;
    output_.add_completions(last_completions_);
  }
  profiler.step_done(batch, data_seconds - batch.model_seconds, seconds, metrics);
  metrics.update(std::exchange(for_next_line_, Json::object()));
  bool is_best = false;
  if (held_out_ != nullptr &&
      (steps_done_ == last_step_ || is_due(plan_.validation.every, steps_done_))) {
    is_best = validate(metrics);
    profiler.skip_ahead();
  }
  // The metrics are written before the save, so that no checkpoint is ever ahead of them.
  output_.add_metrics(metrics, data_.nominal_samples.value());
  show_step(result, metrics, plan_.run.engine.loss_scale.dynamic, observer_);
  return save_if_due(result, is_best);
}

std::optional<TrainingLoop::End> TrainingLoop::save_if_due(const StepResult& result, bool is_best) {
  const bool last = steps_done_ == last_step_;
  if (!data_.unscored_metrics.empty() || (result.stop_requested && !last)) return stop();
  const bool ends_early = last && last_step_ < plan_.total_steps;
  if (ends_early)
    observer_.note(formatted("stopping early: the held-out {} has not {} in {}",
                             plan_.validation.metric.name,
                             plan_.validation.metric.sign > 0 ? "fallen" : "risen",
                             counted(data_.validation.value().since_best, "evaluation")));
  const bool due = is_due(save_steps_, steps_done_) || (last && save_steps_) || ends_early ||
                   (last && plan_.validation.keeps_best);
  // A checkpoint whose weights may be broken must not push out the earlier checkpoints.
  const bool is_sound = std::isfinite(result.loss);
  const bool is_asked_for = (is_best && plan_.validation.keeps_best) || (due && is_sound);
  if ((is_asked_for || (!last && is_sound && automatic_save_is_due())) &&
      save(/*automatic=*/!is_asked_for) && !last) {
    if (writer_.gave_up()) return End::kStoppedWithoutCheckpoint;
    // No step is taken that could not be saved.
    if (!reserve_.restore([&] { return observer_.stop_requests() > 0; })) return End::kStopped;
  }
  writer_.check();
  return std::nullopt;
}

TrainingLoop::End TrainingLoop::stop() {
  if (reserve_.has_space_only_for_export()) return End::kStoppedWithoutCheckpoint;
  save();
  finish_saving();
  return writer_.gave_up() ? End::kStoppedWithoutCheckpoint : End::kStopped;
}

bool TrainingLoop::automatic_save_is_due() {
  if (!automatic_saves_.is_due(steps_done_)) return false;
  finish_saving();
  if (reserve_.has_space_for_automatic_checkpoint()) return true;
  automatic_saves_.count_from(steps_done_);
  if (!std::exchange(warned_of_full_disk_, true))
    observer_.warning(
        "the disk has no space for an automatic checkpoint, so the work would be lost if the run "
        "were killed");
  return false;
}

void TrainingLoop::check_ended_well() {
  if (!last_result_ || std::isfinite(last_result_->gradient_norm)) return;
  const std::string last =
      formatted("in the last step, {}, {}", steps_done_, describe_non_finite(*last_result_));
  if (std::isfinite(last_result_->loss)) {
    if (engine_.progress().updates > 0 || plan_.run.engine.loss_scale.dynamic) return;
    throw DivergenceError(
        "every step was skipped, so no model was written; {}. Check the weights and the loss "
        "scale",
        last);
  }
  // The cause may have been one bad sample, and then the work must not be lost.
  const size_t automatic = replaceable_checkpoint(checkpoints_, INT64_MAX) ? 1 : 0;
  const bool has_checkpoint =
      job_.exchange(list_checkpoints(checkpoints_).size() > automatic ? "yes" : "").front() ==
      "yes";
  if (!has_checkpoint && engine_.progress().updates > 0) save();
  finish_saving();
  throw DivergenceError(
      "no model was written: {}. Lower the learning rate, and check the weights and the data. "
      "`zerotrain consolidate` exports a checkpoint all the same",
      last);
}

void TrainingLoop::save_the_work() {
  if (!last_result_) return;
  if (saved_step_ != steps_done_) save();
  finish_saving();
  if (writer_.gave_up()) return;
  observer_.note(
      formatted("the work is saved in {}", checkpoint_path(checkpoints_, steps_done_).string()));
}

bool TrainingLoop::save(bool automatic) {
  const double start = seconds_now();
  finish_saving();
  job_.enter(formatted("during the save of step {}", steps_done_));
  const bool tight = !reserve_.prepare_for_checkpoint();
  output_.flush_metrics();
  saved_step_ = steps_done_;
  automatic_saves_.count_from(steps_done_);
  writer_.set_kind(!std::isfinite(last_result_.value().loss) ? SaveKind::kSuspect
                   : automatic                               ? SaveKind::kAutomatic
                                                             : SaveKind::kLasting);
  if (std::string state = training_.state(); !state.empty() && job_.rank() == 0)
    writer_.set_own_file(kSourceStateFile, std::move(state));
  save_checkpoint(writer_, plan_.description, plan_.run, engine_, data_);
  if (tight) finish_saving();
  for_next_line_["save_stall_s"] = seconds_now() - start;
  return tight;
}

void TrainingLoop::finish_saving() {
  if (saved_step_) job_.enter(formatted("during the save of step {}", *saved_step_));
  writer_.finish();
}

}  // namespace zerotrain
