#include "runtime/run/training_loop.h"

#include <cmath>

#include "checkpoint/checkpoint_folder.h"
#include "models/tallies.h"
#include "runtime/monitor/step_metrics.h"
#include "runtime/run/trained_model.h"

namespace zerotrain {
namespace {

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

}  // namespace

TrainingLoop::TrainingLoop(const TrainingPlan& plan, const Path& checkpoints, EngineCore& engine,
                           DiskReserve& reserve, MetricsSink metrics, Job& job, Observer& observer)
    : plan_(plan),
      checkpoints_(checkpoints),
      engine_(engine),
      reserve_(reserve),
      metrics_(std::move(metrics)),
      job_(job),
      observer_(observer),
      save_steps_(plan.config().save_steps.if_given()),
      eval_steps_(plan.config().eval_steps.if_given()),
      writer_(job, engine.ledger(),
              {.folder = checkpoints,
               .keep_last = plan.config().keep_last.if_given(),
               .make_room = [&reserve] { reserve.release(); }},
              observer),
      data_(plan.start),
      steps_done_(plan.steps_done) {}

double TrainingLoop::held_out_loss() {
  job_.enter("during the evaluation");
  return mean_loss(engine_, plan_.run, plan_.data.held_out.value());
}

TrainingLoop::End TrainingLoop::run(Profiler& profiler) {
  const BatchPlan batches(plan_.data.training, plan_.run.grouping(),
                          plan_.placement().stored.architecture.width,
                          data_.shuffled ? std::optional<uint64_t>(data_.seed) : std::nullopt);
  std::optional<End> early;
  try {
    while (steps_done_ < plan_.total_steps && !early) early = take_step(batches, profiler);
  } catch (const CapacityError&) {
    // The weights are as the last step left them. Other ranks would be waiting in a collective.
    if (job_.size() == 1) save_the_work();
    throw;
  }
  profiler.finish();
  finish_saving();
  reserve_.release_unless_the_export_fits_beside();
  metrics_.flush();
  if (early != End::kStopped) check_ended_well();
  return early.value_or(End::kFinished);
}

// Gives an end if the run was asked to stop early.
std::optional<TrainingLoop::End> TrainingLoop::take_step(const BatchPlan& batches,
                                                         Profiler& profiler) {
  job_.enter(formatted("in step {}", steps_done_ + 1));
  const double start = seconds_now();
  const int64_t epoch = data_.position.epoch;
  DataPosition position = data_.position;
  const StepData batch = batches.take(position, plan_.placement().grid.data_rank);
  const double data_seconds = seconds_now() - start;
  const StepResult result =
      engine_.step(batch.passes, batch.targets, observer_.stop_requests() > 0);
  const double seconds = seconds_now() - start;
  data_.position = position;
  steps_done_ = result.step;
  last_result_ = result;
  const bool last = steps_done_ == plan_.total_steps;

  Json metrics = metrics_of(result, seconds);
  metrics.update({{"epoch", epoch},
                  {"samples", batch.sequences},
                  {"tokens", batch.tokens},
                  {"target_tokens", batch.targets},
                  {"tokens_per_s", static_cast<double>(batch.tokens) / seconds}});
  metrics.update(
      Json(read_tallies(plan_.placement().stored.architecture, engine_.tallies(), batch.targets)));
  profiler.step_done(batch, data_seconds, seconds, metrics);
  if (save_stall_) metrics["save_stall_s"] = *std::exchange(save_stall_, std::nullopt);
  if (plan_.data.held_out && (last || is_due(eval_steps_, steps_done_))) {
    metrics["eval_loss"] = held_out_loss();
    profiler.skip_ahead();
  }
  // Before the save, so that no checkpoint is ever ahead of the metrics.
  metrics_.add(metrics);
  show_step(result, metrics, plan_.run.engine.loss_scale.dynamic, observer_);

  const bool stopping = result.stop_requested && !last;
  if (stopping && reserve_.has_room_only_for_the_export()) return End::kStoppedWithoutRoom;
  const bool due = is_due(save_steps_, steps_done_) || (last && save_steps_);
  // Weights that may be broken must not push out the checkpoints from before.
  if (stopping || (due && std::isfinite(result.loss))) {
    // No step is taken that could not be saved.
    if (save() && !stopping && !last) {
      finish_saving();
      if (!reserve_.restore([&] { return observer_.stop_requests() > 0; })) return End::kStopped;
    }
  }
  writer_.check();
  return stopping ? std::optional(End::kStopped) : std::nullopt;
}

void TrainingLoop::check_ended_well() {
  if (!last_result_ || std::isfinite(last_result_->gradient_norm)) return;
  const std::string last =
      formatted("in the last step, {}, {}", steps_done_, describe_non_finite(*last_result_));
  if (std::isfinite(last_result_->loss)) {
    if (engine_.progress().updates > 0) return;
    if (plan_.run.engine.loss_scale.dynamic)
      return observer_.warning(
          "every step overflowed, so the model is unchanged. Train for longer, or lower "
          "fp16.initial_scale_power");
    throw DivergenceError(
        "every step was skipped, so no model was written; {}. Check the weights and the loss "
        "scale",
        last);
  }
  // It may have been one bad sample, and then the work must not be lost.
  const bool has_checkpoint =
      job_.exchange(list_checkpoints(checkpoints_).empty() ? "" : "yes").front() == "yes";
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
  observer_.note(
      formatted("the work is saved in {}", checkpoint_path(checkpoints_, steps_done_).string()));
}

bool TrainingLoop::save() {
  const double start = seconds_now();
  finish_saving();
  job_.enter(formatted("during the save of step {}", steps_done_));
  const bool took_reserve = reserve_.release_for_checkpoint();
  metrics_.flush();
  saved_step_ = steps_done_;
  save_checkpoint(writer_, plan_.description, plan_.run, engine_, data_);
  save_stall_ = seconds_now() - start;
  return took_reserve;
}

void TrainingLoop::finish_saving() {
  if (saved_step_) job_.enter(formatted("during the save of step {}", *saved_step_));
  writer_.finish();
}

}  // namespace zerotrain
