#include <cmath>

#include "checkpoint/checkpoint_folder.h"
#include "data/companion_files.h"
#include "runtime/commands/commands.h"
#include "runtime/config/config_keys.h"
#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"
#include "runtime/launch/agreement.h"
#include "runtime/launch/launcher.h"
#include "runtime/monitor/monitors.h"
#include "runtime/monitor/profiler.h"
#include "runtime/monitor/report.h"
#include "runtime/monitor/step_metrics.h"
#include "runtime/run/disk_room.h"
#include "runtime/run/fit_check.h"
#include "runtime/run/output_folder.h"
#include "runtime/run/resume.h"
#include "runtime/run/run_files.h"
#include "runtime/run/trained_model.h"

namespace zerotrain {
namespace {

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

// The constructor checks all input and changes nothing. Only rank 0 has an `output`.
class Training {
 public:
  Training(Config& config, const RunOptions& run, OutputFolder* output, Job& job,
           Observer& observer)
      : config_(config),
        run_(run),
        output_(output),
        job_(job),
        observer_(observer),
        profiling_(config),
        monitoring_(config, run.output),
        checkpoint_(run.resume ? choose_checkpoint(*run.resume, run.checkpoints(), job, observer)
                               : std::nullopt),
        setup_(config, job, run.from_scratch ? Purpose::kTrainingFromScratch : Purpose::kTraining,
               observer, checkpoint_ ? &*checkpoint_ : nullptr),
        places_(run.output, setup_.tuning.lora.has_value()),
        shape_(read_batch_shape(config, setup_.grid, observer)),
        chooses_token_rows_(setup_.tuning.lora && setup_.tuning.lora->token_rows.empty() &&
                            !config.is_decided(flag_key("trainable-tokens"))) {
    if (checkpoint_ && chooses_token_rows_) {
      if (const Path adapter = checkpoint_->model_folder() / kAdapterConfig; exists(adapter))
        setup_.train_token_rows(read_token_rows(adapter, setup_.architecture));
    }
    description_ = describe_trained_model(setup_, config);
    if (checkpoint_) {
      if (setup_.trained_from) adopt_base_of(*checkpoint_, setup_);
      check_same_model(*checkpoint_, description_, setup_);
      adopt_base_of(*checkpoint_, setup_);
    }
    plan_within_memory();
    setup_.engine_options.seed = data_.seed;
    check_same_config(config, job);  // with every "auto" resolved
    // The batch sizes hold only for this many ranks. Several hosts need their own flags anyway.
    if (job_.local_size() == job_.size()) config_.set(flag_key("nproc"), job_.size());
    exported_ = exported_part(description_, setup_);
    inputs_ = inputs_of(config_, setup_);
    job.enter("during the load");
    // With this, no rank has found fault with the input.
    stage_ = static_cast<Stage>(
        job.exchange({output_ != nullptr ? static_cast<char>(check_output()) : ' '})[0][0]);
  }

  TrainingOutcome run() {
    if (stage_ != Stage::kUnfinished) return complete_finished_run();
    announce();
    EngineCore engine(job_, *setup_.device, setup_.model, setup_.engine_options, observer_);
    checkpoint_ ? load_checkpoint(*checkpoint_, setup_, engine)
                : engine.load(StateKind::kWeights, setup_.starting_weights(data_.seed));
    reserve_.emplace(disk_needs(), insists(), job_, observer_);
    CheckpointWriter writer(job_, engine.ledger(),
                            {.folder = run_.checkpoints(),
                             .keep_last = run_.keep_last,
                             .make_room = [&] { make_room(); }},
                            observer_);
    if (output_ != nullptr) begin_output();
    job_.barrier();
    if (held_out_) observer_.note(formatted("held-out loss at the start: {:.4f}", score(engine)));

    Profiler profiler(profiling_, setup_, job_, observer_);
    observer_.training_started(steps_done_ + 1, total_steps_, monitoring_.steps_per_print);
    try {
      TrainingOutcome outcome = train_and_export(engine, writer, profiler);
      make_room();
      write_report(outcome.finished ? "finished" : "stopped on request", profiler);
      return outcome;
    } catch (const std::exception& error) {
      make_room();
      write_report("failed: " + job_.fail(error).message, profiler);
      throw;
    }
  }

 private:
  enum class Stage : char { kUnfinished = 'u', kFinished = 'f', kExported = 'e' };

  int64_t own_steps() const { return run_.resumes_in_place() ? steps_done_ : 0; }
  bool insists() const { return config_.boolean(flag_key("no-fit-check"), false); }

  void make_room() {
    if (reserve_) reserve_->release();
  }

  Stage check_output() const {
    const bool finished = checkpoint_ && run_.resumes_in_place() && steps_done_ >= total_steps_ &&
                          list_checkpoints(run_.checkpoints()).rbegin()->first == steps_done_;
    const bool exported =
        finished && ModelFolder(places_.own).is_as_new_as(OutputFolder::metrics_in(run_.output));
    if (const Json record = output_->earlier_config(); finished && !record.is_null())
      check_nothing_changes(record, config_, exported);
    if (exported) return Stage::kExported;
    check_export(run_, places_, exported_, inputs_);
    check_other_outputs(run_, *output_, own_steps(), profiling_.trace, inputs_);
    if (const auto shortage = disk_needs().shortage(); shortage && !insists())
      throw CapacityError("{}. --no-fit-check tries anyway", *shortage);
    return finished ? Stage::kFinished : Stage::kUnfinished;
  }

  DiskNeeds disk_needs() const {
    const auto saved = list_checkpoints(run_.checkpoints());
    return {.export_folder = places_.own,
            .export_bytes = run_.exports ? exported_.stored_bytes() : 0,
            .checkpoints = run_.checkpoints(),
            .checkpoint_bytes = steps_done_ < total_steps_
                                    ? checkpoint_bytes_of(description_, setup_.engine_options.zero)
                                    : 0,
            .saves = saves_due(run_.save_steps, steps_done_, total_steps_),
            .keep_last = run_.keep_last,
            .existing = std::distance(saved.begin(), saved.upper_bound(own_steps()))};
  }

  TrainingOutcome complete_finished_run() {
    observer_.note(
        formatted("this run is finished, after {}. More --epochs or --max-steps go on with it",
                  counted(steps_done_, "step")));
    if (stage_ == Stage::kExported) return {.result = places_.own};
    if (!run_.exports) return {};
    EngineCore engine(job_, *setup_.device, setup_.model, setup_.engine_options, observer_);
    load_checkpoint(checkpoint_.value(), setup_, engine);
    return hand_back(engine);
  }

  void begin_output() {
    monitors_.emplace(monitoring_, shape_.global_batch(), steps_done_,
                      output_->holds_earlier_run() && own_steps() == 0, observer_);
    prepare_checkpoint_folder(run_.checkpoints(), own_steps(), observer_);
    output_->begin(resolved_document(config_), own_steps(), inputs_);
    mark_output_as_own(job_);
  }

  TrainingOutcome train_and_export(EngineCore& engine, CheckpointWriter& writer,
                                   Profiler& profiler) {
    const BatchPlan plan(dataset_, shape_,
                         run_.shuffle ? std::optional<uint64_t>(data_.seed) : std::nullopt);
    bool stopped = false;
    try {
      while (steps_done_ < total_steps_ && !stopped)
        stopped = !take_step(engine, plan, writer, profiler);
    } catch (const CapacityError&) {
      // The weights are as the last step left them. Other ranks would be waiting in a collective.
      if (job_.size() == 1) save_the_work(engine, writer);
      throw;
    }
    profiler.finish();
    finish_saving(writer);
    reserve_->release_unless_the_export_fits_beside();
    if (output_ != nullptr) output_->flush_metrics(observer_);
    if (stopped)
      return {.finished = false, .result = checkpoint_path(run_.checkpoints(), steps_done_)};
    check_ended_well(engine, writer);
    check_export_again(engine, writer);
    return hand_back(engine);
  }

  TrainingOutcome hand_back(EngineCore& engine) {
    if (run_.exports) {
      export_trained_model(exported_, setup_, engine, job_, places_.own, observer_,
                           [&] { make_room(); });
    }
    if (output_ != nullptr) remove_earlier_exports(run_, places_);
    return {.result = run_.exports ? places_.own : Path()};
  }

  // A file may have been put in its way while the run trained.
  void check_export_again(const EngineCore& engine, CheckpointWriter& writer) {
    std::string obstacle;
    try {
      if (output_ != nullptr) check_export(run_, places_, exported_, inputs_);
    } catch (const InputError& error) {
      obstacle = error.what();
    }
    obstacle = job_.exchange(obstacle).front();
    if (obstacle.empty()) return;
    save_the_work(engine, writer);
    throw InputError("{}. --resume auto then writes the export", obstacle);
  }

  void save_the_work(const EngineCore& engine, CheckpointWriter& writer) {
    if (!last_result_) return;
    if (saved_step_ != steps_done_) save(engine, writer);
    finish_saving(writer);
    observer_.note(formatted("the work is saved in {}",
                             checkpoint_path(run_.checkpoints(), steps_done_).string()));
  }

  void check_ended_well(const EngineCore& engine, CheckpointWriter& writer) {
    if (!last_result_ || std::isfinite(last_result_->gradient_norm)) return;
    const std::string last =
        formatted("in the last step, {}, {}", steps_done_, describe_non_finite(*last_result_));
    if (std::isfinite(last_result_->loss)) {
      if (engine.progress().updates > 0) return;
      if (setup_.engine_options.loss_scale.dynamic)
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
        job_.exchange(list_checkpoints(run_.checkpoints()).empty() ? "" : "yes").front() == "yes";
    if (!has_checkpoint && engine.progress().updates > 0) save(engine, writer);
    finish_saving(writer);
    throw DivergenceError(
        "no model was written: {}. Lower the learning rate, and check the weights and the data. "
        "`zerotrain consolidate` exports a checkpoint all the same",
        last);
  }

  // The run has its result already, or its own error.
  void write_report(const std::string& status, const Profiler& profiler) const {
    if (output_ == nullptr) return;
    try {
      output_->write_report(
          {formatted("zerotrain: {}", run_.output.string()),
           {{"Status", status},
            {"Run", setup_.summary()},
            {"Model", as_typed(config_.value(flag_key("model")))},
            {"Data", formatted("{}: {} with {}", join(config_.texts(flag_key("data"))),
                               counted(dataset_.size(), "sample"),
                               counted(dataset_.total().tokens, "token"))},
            {"Too long", left_out_.value_or("nothing was cut or left out")},
            {"Steps", formatted("{} of {}, each of {}", steps_done_, total_steps_,
                                counted(shape_.global_batch(), "sample"))},
            {"Last loss", last_result_ ? formatted("{:.4f}", last_result_->loss) : "none"}},
           resolved_document(config_),
           profiler.mean_breakdown()});
    } catch (const Error& error) {
      observer_.warning(formatted("there is no report: {}", error.what()));
    }
  }

  // Under --too-long without --seq-len, a run whose records do not fit takes the length that does.
  // It keeps that when it is resumed, whatever memory it has then.
  void plan_within_memory() {
    const Config given = config_;
    try {
      const bool keeps_length = checkpoint_ && DataSource::may_fit_length(config_);
      plan_run(keeps_length ? checkpoint_->manifest().data.fitted_length : std::nullopt);
    } catch (const RecordsTooLong& refusal) {
      config_ = given;
      if (!DataSource::may_fit_length(config_)) throw;
      observer_.note(formatted("the memory holds samples of {} tokens", refusal.length));
      plan_run(refusal.length);
    }
  }

  void plan_run(std::optional<int64_t> fitted_length) {
    if (fitted_length) config_.set(flag_key("seq-len"), *fitted_length);
    read_data();
    data_ = {.fingerprint = dataset_.fingerprint(),
             .samples = dataset_.size(),
             .seed = config_.integer(
                 flag_key("seed"), checkpoint_ ? checkpoint_->manifest().data.seed : kDefaultSeed),
             .shuffled = run_.shuffle,
             .clock = dataset_.provenance().clock,
             .fitted_length = fitted_length};
    if (checkpoint_) {
      data_.position = resumed_position(*checkpoint_, data_, run_.changed_data, observer_);
      steps_done_ = checkpoint_->manifest().engine.step;
    }
    total_steps_ = read_total_steps();
    if (checkpoint_ && steps_done_ >= total_steps_ && has_other_samples(*checkpoint_, data_)) {
      throw InputError(
          "{} has taken {}, so none is left for the new data. --max-steps counts them all: raise "
          "it, or give --epochs",
          checkpoint_->folder().string(), counted(steps_done_, "step"));
    }
    if (checkpoint_)
      compare_defaults(*checkpoint_, config_, has_dropout(), total_steps_, observer_);
    read_training_options(config_, total_steps_, setup_.engine_options, observer_);
    if (checkpoint_) check_same_optimizer(*checkpoint_, setup_.engine_options.optimizer);
    check_fit(config_, setup_, shape_, dataset_, job_, observer_);
  }

  void read_data() {
    job_.enter("while the data was read");
    DataSource source(config_, setup_.files, setup_.architecture, setup_.host_cores, job_);
    // A template that prints the date must give the same samples on the day of a resume.
    if (checkpoint_)
      source.options.clock = checkpoint_->manifest().data.clock.value_or(source.options.clock);
    dataset_ = source.open(config_, "data", job_, observer_);
    left_out_ = describe_left_out(dataset_, source.options);
    if (run_.has_eval_data) held_out_ = source.open(config_, "eval-data", job_, observer_);
    if (chooses_token_rows_ && !checkpoint_) {
      setup_.train_token_rows(rows_for(unlearnt_tokens(setup_, dataset_),
                                       setup_.tuning.lora.value(), setup_.architecture));
      description_ = describe_trained_model(setup_, config_);
    }
    if (source.options.chat_template) {
      description_.files[kChatTemplateFile] = *source.options.chat_template;
      description_.files.erase(kToolsTemplateFile);
    }
    for (const std::optional<int32_t> id :
         {dataset_.provenance().end_of_call, dataset_.provenance().end_of_turn}) {
      if (id) description_.add_stop_token(*id);
    }
  }

  // Counted from the position, since a resumed run may have another batch size.
  int64_t read_total_steps() {
    const std::string epochs_key = flag_key("epochs");
    if (const std::optional<int64_t> steps = config_.optional_integer(flag_key("max-steps"))) {
      if (config_.is_decided(epochs_key))
        observer_.note("--max-steps decides the run's length, and --epochs does not");
      return *steps;
    }
    const double epochs = config_.number(epochs_key, 1, {.most = 1e9, .open_below = true});
    const int64_t per_epoch = ceil_div(dataset_.size(), shape_.global_batch());
    const int64_t left_in_epoch =
        ceil_div(dataset_.size() - data_.position.sample, shape_.global_batch());
    const int64_t behind = (data_.position.epoch + 1) * per_epoch - left_in_epoch;
    const auto all = static_cast<int64_t>(std::ceil(epochs * static_cast<double>(per_epoch)));
    return steps_done_ + std::max<int64_t>(all - behind, 0);
  }

  bool has_dropout() const {
    return setup_.architecture.dropout.any() ||
           (setup_.tuning.lora && setup_.tuning.lora->dropout > 0);
  }

  void announce() const {
    observer_.note("training " + setup_.summary());
    if (has_dropout() && setup_.engine_options.dropout)
      observer_.note("dropout is applied; --no-dropout turns it off");
    if (chooses_token_rows_ && !setup_.tuning.lora.value().token_rows.empty()) {
      observer_.note(formatted(
          "the base has not learnt the chat template's tokens, so their rows train too: {}. "
          "--trainable-tokens none turns that off",
          join(setup_.tuning.lora.value().token_rows.begin()->second)));
    }
    observer_.note(formatted("{} with {}; {} of {}", counted(dataset_.size(), "sample"),
                             counted(dataset_.total().tokens, "token"),
                             counted(total_steps_, "step"),
                             counted(shape_.global_batch(), "sample")));
    if (checkpoint_) observer_.note(formatted("resuming from {}", checkpoint_->folder().string()));
    if (run_.resume && !checkpoint_)
      observer_.note("there is no checkpoint to resume from; starting afresh");
  }

  double score(EngineCore& engine) const {
    ZEROTRAIN_ASSERT(held_out_);
    job_.enter("during the evaluation");
    return mean_loss(engine, *held_out_, shape_.micro_batch);
  }

  // Returns false if the run was asked to stop early.
  bool take_step(EngineCore& engine, const BatchPlan& plan, CheckpointWriter& writer,
                 Profiler& profiler) {
    job_.enter(formatted("in step {}", steps_done_ + 1));
    const double start = seconds_now();
    const int64_t epoch = data_.position.epoch;
    DataPosition position = data_.position;
    const StepData batch = plan.take(position, setup_.grid.data_rank);
    const double data_seconds = seconds_now() - start;
    const StepResult result =
        engine.step(batch.micro_batches, batch.targets, observer_.stop_requests() > 0);
    const double seconds = seconds_now() - start;
    data_.position = position;
    steps_done_ = result.step;
    last_result_ = result;
    const bool last = steps_done_ == total_steps_;

    Json metrics = metrics_of(result, seconds);
    metrics.update({{"epoch", epoch},
                    {"samples", batch.sequences},
                    {"tokens", batch.tokens},
                    {"target_tokens", batch.targets},
                    {"tokens_per_s", static_cast<double>(batch.tokens) / seconds}});
    profiler.step_done(batch, data_seconds, seconds, metrics);
    if (save_stall_) metrics["save_stall_s"] = *std::exchange(save_stall_, std::nullopt);
    if (held_out_ && (last || is_due(run_.eval_steps, steps_done_))) {
      metrics["eval_loss"] = score(engine);
      profiler.skip_ahead();
    }
    // Before the save, so that no checkpoint is ever ahead of the metrics.
    if (output_ != nullptr) output_->add_metrics(metrics, observer_);
    if (monitors_) monitors_->add(metrics);
    show_step(result, metrics, setup_.engine_options.loss_scale.dynamic, observer_);

    const bool stopping = result.stop_requested && !last;
    const bool due = is_due(run_.save_steps, steps_done_) || (last && run_.save_steps);
    // Weights that may be broken must not push out the checkpoints from before.
    if (stopping || (due && std::isfinite(result.loss))) {
      // No step is taken that could not be saved.
      if (save(engine, writer) && !stopping && !last) {
        finish_saving(writer);
        reserve_->restore();
      }
    }
    writer.check();
    return !stopping;
  }

  // Returns whether it took the reserve.
  bool save(const EngineCore& engine, CheckpointWriter& writer) {
    const double start = seconds_now();
    finish_saving(writer);
    job_.enter(formatted("during the save of step {}", steps_done_));
    const bool took_reserve = reserve_->release_for_checkpoint();
    if (output_ != nullptr) output_->flush_metrics(observer_);
    saved_step_ = steps_done_;
    save_checkpoint(writer, description_, setup_, engine, data_);
    save_stall_ = seconds_now() - start;
    return took_reserve;
  }

  void finish_saving(CheckpointWriter& writer) const {
    if (saved_step_) job_.enter(formatted("during the save of step {}", *saved_step_));
    writer.finish();
  }

  Config& config_;
  const RunOptions& run_;
  OutputFolder* output_;
  Job& job_;
  Observer& observer_;
  ProfilerOptions profiling_;
  MonitorOptions monitoring_;
  std::optional<Checkpoint> checkpoint_;
  Setup setup_;
  ExportPlaces places_;
  ModelDescription description_;
  ModelDescription exported_;
  Inputs inputs_;
  Stage stage_ = Stage::kUnfinished;
  BatchShape shape_;
  bool chooses_token_rows_;  // by the data, or as the checkpoint did
  Dataset dataset_;
  std::optional<std::string> left_out_;
  std::optional<Dataset> held_out_;
  DataProgress data_;
  int64_t steps_done_ = 0;
  int64_t total_steps_ = 0;
  std::optional<int64_t> saved_step_;
  std::optional<double> save_stall_;  // for the next line of metrics
  std::optional<StepResult> last_result_;
  std::optional<DiskReserve> reserve_;
  std::optional<Monitors> monitors_;  // on rank 0 only
};

}  // namespace

TrainingOutcome train(Config config, Job& job, Observer& observer) {
  const RunOptions run(config);
  // Before a download, which may take long.
  std::optional<OutputFolder> output;
  if (job.rank() == 0)
    output.emplace(run.output, OutputFolder::Permission{run.overwrite, run.resumes_in_place()});
  check_shared_folder(run.output, job);
  return Training(config, run, output ? &*output : nullptr, job, observer).run();
}

}  // namespace zerotrain
