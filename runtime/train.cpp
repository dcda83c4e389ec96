#include <cmath>

#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/checkpoint_writer.h"
#include "runtime/commands.h"
#include "runtime/config_keys.h"
#include "runtime/engine_config.h"
#include "runtime/fit_check.h"
#include "runtime/flags.h"
#include "runtime/output_folder.h"
#include "runtime/profiler.h"
#include "runtime/resume.h"
#include "runtime/run_options.h"
#include "runtime/trained_model.h"

namespace zerotrain {
namespace {

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

// The constructor checks all input and changes nothing but the lock on the output folder.
class Training {
 public:
  Training(Config& config, const RunOptions& run, Job& job, Observer& observer)
      : config_(config),
        run_(run),
        job_(job),
        observer_(observer),
        profiling_(config),
        setup_(config, job, run.from_scratch ? Purpose::kTrainingFromScratch : Purpose::kTraining,
               observer),
        description_(describe_trained_model(setup_, config)),
        base_fingerprint_(setup_.weights ? fingerprint_of(*setup_.weights) : ""),
        shape_(read_batch_shape(config, setup_.grid, observer)) {
    if (run.resume) checkpoint_ = choose_checkpoint(*run.resume, run.checkpoints(), job, observer);
    read_data();
    data_ = {.fingerprint = dataset_.fingerprint(),
             .samples = dataset_.size(),
             .seed = config.integer(flag_key("seed"),
                                    checkpoint_ ? checkpoint_->manifest().data.seed : kDefaultSeed),
             .shuffled = run.shuffle,
             .clock = dataset_.provenance().clock};
    if (checkpoint_) {
      check_same_model(*checkpoint_, description_, base_fingerprint_, setup_.base_name, observer);
      data_.position = resumed_position(*checkpoint_, data_, run.restart_data, observer);
      steps_done_ = checkpoint_->manifest().engine.step;
    }
    total_steps_ = read_total_steps();
    read_training_options(config, total_steps_, setup_.engine_options, observer);
    if (checkpoint_) check_same_optimizer(*checkpoint_, setup_.engine_options.optimizer);
    check_fit(config, setup_, shape_, dataset_, job, observer);
    setup_.engine_options.seed = data_.seed;
    if (job.rank() == 0) output_.emplace(run.output);
    job.barrier();  // no rank has found fault with the input
  }

  TrainingOutcome run() {
    announce();
    Engine engine(job_, *setup_.device, setup_.model, setup_.engine_options, observer_);
    load(engine);
    CheckpointWriter writer(job_, engine.ledger(), {run_.checkpoints(), run_.keep_last}, observer_);
    if (output_) {
      const int64_t own_steps = run_.resumes_in_place() ? steps_done_ : 0;
      prepare_checkpoint_folder(run_.checkpoints(), own_steps, observer_);
      output_->begin(resolved_document(config_), own_steps);
    }
    job_.barrier();
    if (held_out_) observer_.note(formatted("held-out loss at the start: {:.4f}", score(engine)));

    Profiler profiler(profiling_, setup_, job_);
    observer_.training_started(steps_done_ + 1, total_steps_);
    const BatchPlan plan(dataset_, shape_,
                         run_.shuffle ? std::optional<uint64_t>(data_.seed) : std::nullopt);
    while (steps_done_ < total_steps_) {
      if (!take_step(engine, plan, writer, profiler)) {
        profiler.finish();
        writer.finish();
        return {.finished = false, .result = checkpoint_path(run_.checkpoints(), steps_done_)};
      }
    }
    profiler.finish();
    writer.finish();
    if (!run_.exports) return {};
    return {.result = export_trained_model(description_, setup_, engine, job_, run_.output)};
  }

 private:
  void read_data() {
    DataSource source(config_, setup_.folder, setup_.architecture, setup_.host_cores, job_);
    // A template that prints the date must give the same samples on the day of a resume.
    if (checkpoint_)
      source.options.clock = checkpoint_->manifest().data.clock.value_or(source.options.clock);
    dataset_ = source.open(config_, "data", job_, observer_);
    if (run_.has_eval_data) held_out_ = source.open(config_, "eval-data", job_, observer_);
    if (source.options.chat_template)
      description_.files["chat_template.jinja"] = *source.options.chat_template;
    if (const std::optional<int32_t> id = dataset_.provenance().end_of_turn)
      add_stop_token(description_, *id, setup_.architecture);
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

  void announce() const {
    if (!setup_.architecture.dropout_settings.empty()) {
      observer_.note(formatted("the model's dropout is not applied ({})",
                               join(setup_.architecture.dropout_settings)));
    }
    observer_.note("training " + setup_.summary());
    observer_.note(formatted("{} with {}; {} of {}", counted(dataset_.size(), "sample"),
                             counted(dataset_.total().tokens, "token"),
                             counted(total_steps_, "step"),
                             counted(shape_.global_batch(), "sample")));
    if (checkpoint_) observer_.note(formatted("resuming from {}", checkpoint_->folder().string()));
    if (run_.resume && !checkpoint_)
      observer_.note("there is no checkpoint to resume from; starting afresh");
  }

  void load(Engine& engine) const {
    if (!checkpoint_) return engine.load(StateKind::kWeights, setup_.starting_weights(data_.seed));
    for (const StateKind kind : kStateKinds) {
      TensorStore saved = checkpoint_->open(kind);
      if (kind == StateKind::kWeights && checkpoint_->manifest().needs_base())
        saved.fill_in_from(setup_.weights->store);
      engine.load(kind, saved.source());
    }
    engine.restore(checkpoint_->manifest().engine);
  }

  double score(Engine& engine) const {
    ZEROTRAIN_ASSERT(held_out_);
    return mean_loss(engine, *held_out_, shape_.micro_batch);
  }

  // Returns false if the run was asked to stop early.
  bool take_step(Engine& engine, const BatchPlan& plan, CheckpointWriter& writer,
                 Profiler& profiler) {
    const double start = seconds_now();
    const int64_t epoch = data_.position.epoch;
    const StepData batch = plan.take(data_.position, setup_.grid.data_rank);
    const double data_seconds = seconds_now() - start;
    const StepResult result =
        engine.step(batch.micro_batches, batch.targets, observer_.stop_requested());
    const double seconds = seconds_now() - start;
    steps_done_ = result.step;
    const bool last = steps_done_ == total_steps_;

    Json metrics = {{"step", result.step},
                    {"epoch", epoch},
                    {"loss", result.loss},
                    {"grad_norm", result.gradient_norm},
                    {"lr", result.learning_rate},
                    {"loss_scale", result.loss_scale},
                    {"skipped", result.skipped},
                    {"samples", batch.sequences},
                    {"tokens", batch.tokens},
                    {"target_tokens", batch.targets},
                    {"step_time_s", seconds},
                    {"tokens_per_s", static_cast<double>(batch.tokens) / seconds},
                    {"peak_memory_bytes", result.peak_memory_bytes},
                    {"peak_reserved_bytes", result.peak_reserved_bytes}};
    profiler.step_done(batch, data_seconds, seconds, metrics);
    if (save_stall_) metrics["save_stall_s"] = *std::exchange(save_stall_, std::nullopt);
    if (held_out_ && (last || is_due(run_.eval_steps, steps_done_))) {
      metrics["eval_loss"] = score(engine);
      profiler.skip_ahead();
    }
    // Before the save, so that no checkpoint is ever ahead of the metrics.
    if (output_) output_->add_metrics(metrics);
    observer_.step_done(metrics);

    const bool stopping = result.stop_requested && !last;
    if (stopping || is_due(run_.save_steps, steps_done_) || (last && run_.save_steps))
      save(engine, writer);
    writer.check();
    return !stopping;
  }

  void save(const Engine& engine, CheckpointWriter& writer) {
    const double start = seconds_now();
    StateHoldings state;
    for (const StateKind kind : kStateKinds) state[kind] = engine.unique_holdings(kind);
    writer.save({.engine = engine.progress(),
                 .data = data_,
                 .base_fingerprint = base_fingerprint_,
                 .base_model = setup_.base_name,
                 .tensors = description_.tensors},
                description_.files, std::move(state));
    save_stall_ = seconds_now() - start;
  }

  Config& config_;
  const RunOptions& run_;
  Job& job_;
  Observer& observer_;
  ProfilerOptions profiling_;
  Setup setup_;
  ModelDescription description_;
  std::string base_fingerprint_;
  BatchShape shape_;
  Dataset dataset_;
  std::optional<Dataset> held_out_;
  std::optional<Checkpoint> checkpoint_;
  DataProgress data_;
  int64_t steps_done_ = 0;
  int64_t total_steps_ = 0;
  std::optional<double> save_stall_;  // for the next line of metrics
  std::optional<OutputFolder> output_;
};

}  // namespace

TrainingOutcome train(Config config, Job& job, Observer& observer) {
  const RunOptions run(config);
  // Before a download, which may take long.
  if (job.rank() == 0)
    OutputFolder::check(run.output, {.overwrite = run.overwrite, .resume = run.resumes_in_place()});
  return Training(config, run, job, observer).run();
}

}  // namespace zerotrain
