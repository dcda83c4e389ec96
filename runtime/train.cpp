#include <chrono>
#include <cmath>

#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/checkpoint_writer.h"
#include "models/random_weights.h"
#include "runtime/commands.h"
#include "runtime/config_keys.h"
#include "runtime/engine_config.h"
#include "runtime/flags.h"
#include "runtime/output_folder.h"
#include "runtime/resume.h"
#include "runtime/setup.h"

namespace zerotrain {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// The flags that shape the run itself.
struct RunOptions {
  explicit RunOptions(Config& config) {
    for (const char* flag : {"model", "data", "output"}) require_flag(config, flag);
    const auto count = [&](const char* flag) {
      return config.optional_integer(flag_key(flag), Bounds::at_least(1));
    };
    const auto is_set = [&](const char* flag) { return config.boolean(flag_key(flag), false); };
    output = config.text(flag_key("output"), std::nullopt);
    resume = config.optional_text(flag_key("resume"));
    overwrite = is_set("overwrite");
    restart_data = is_set("restart-data");
    from_scratch = is_set("from-scratch");
    shuffle = !is_set("no-shuffle");
    save_steps = count("save-steps");
    keep_last = count("keep-last");
    eval_steps = count("eval-steps");
    has_eval_data = config.is_decided(flag_key("eval-data"));
    if (eval_steps && !has_eval_data) config.reject(flag_key("eval-steps"), "it needs --eval-data");
    // Permissions are for this launch, and must not come along when the resolved config is reused.
    for (const char* flag : {"overwrite", "resume", "restart-data"}) config.erase(flag_key(flag));
  }

  Path checkpoints() const { return OutputFolder::checkpoints_in(output); }

  // Whether what the output folder holds is this run's own past.
  bool resumes_in_place() const {
    if (!resume || *resume == "auto") return resume.has_value();
    std::error_code ignored;
    return equivalent(canonical(find_checkpoint(*resume)).parent_path(), checkpoints(), ignored);
  }

  Path output;
  std::optional<std::string> resume;
  bool overwrite;
  bool restart_data;
  bool from_scratch;
  bool shuffle;
  bool has_eval_data;
  std::optional<int64_t> save_steps;
  std::optional<int64_t> keep_last;
  std::optional<int64_t> eval_steps;
};

bool is_due(std::optional<int64_t> every, int64_t step) { return every && step % *every == 0; }

ModelDescription describe_model(const Setup& setup, Config& config) {
  ModelDescription model{.files = read_companion_files(setup.folder)};
  if (setup.weights) {
    model.tensors = setup.weights->tensors;
  } else {
    for (const TensorSpec& tensor : tensors_of(setup.model))
      model.tensors.push_back({tensor.name, tensor.shape, tensor.name});
    model.set_dtype(setup.engine_options.zero.dtype);
  }
  if (const std::optional<DType> dtype = read_dtype(config, flag_key("export-dtype")))
    model.set_dtype(*dtype);
  return model;
}

// The constructor checks all input and changes nothing but the lock on the output folder.
class Training {
 public:
  Training(Config& config, const RunOptions& run, Job& job, Observer& observer)
      : config_(config),
        run_(run),
        job_(job),
        observer_(observer),
        setup_(config, job, run.from_scratch, observer),
        description_(describe_model(setup_, config)),
        base_fingerprint_(setup_.weights ? fingerprint_of(*setup_.weights) : ""),
        shape_(read_batch_shape(config, setup_.grid, observer)),
        dataset_(setup_.read_data(config, "data", observer)) {
    if (run.has_eval_data) held_out_ = setup_.read_data(config, "eval-data", observer);
    if (run.resume) checkpoint_ = choose_checkpoint(*run.resume, run.checkpoints(), job, observer);
    data_ = {.fingerprint = dataset_.fingerprint(),
             .samples = dataset_.size(),
             .seed = config.integer(flag_key("seed"),
                                    checkpoint_ ? checkpoint_->manifest().data.seed : kDefaultSeed),
             .shuffled = run.shuffle};
    if (checkpoint_) {
      check_same_model(*checkpoint_, description_, base_fingerprint_, observer);
      data_.position = resumed_position(*checkpoint_, data_, run.restart_data, observer);
      steps_done_ = checkpoint_->manifest().engine.step;
    }
    total_steps_ = read_total_steps();
    read_training_options(config, total_steps_, setup_.engine_options, observer);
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

    observer_.training_started(steps_done_ + 1, total_steps_);
    BatchPlan plan(dataset_, shape_,
                   run_.shuffle ? std::optional<uint64_t>(data_.seed) : std::nullopt);
    while (steps_done_ < total_steps_) {
      if (!take_step(engine, plan, writer)) {
        writer.finish();
        return {.finished = false, .result = checkpoint_path(run_.checkpoints(), steps_done_)};
      }
    }
    writer.finish();
    export_model(engine);
    return {.result = OutputFolder::model_in(run_.output)};
  }

 private:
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
                             counted(dataset_.token_count(), "token"),
                             counted(total_steps_, "step"),
                             counted(shape_.global_batch(), "sample")));
    if (checkpoint_) observer_.note(formatted("resuming from {}", checkpoint_->folder().string()));
    if (run_.resume && !checkpoint_)
      observer_.note("there is no checkpoint to resume from; starting afresh");
  }

  void load(Engine& engine) const {
    if (checkpoint_) {
      for (const StateKind kind : kStateKinds)
        engine.load(kind, source_of(checkpoint_->open(kind)));
      engine.restore(checkpoint_->manifest().engine);
    } else if (setup_.weights) {
      engine.load(StateKind::kWeights, source_of(setup_.weights->store));
    } else {
      engine.load(StateKind::kWeights,
                  std::bind_front(&RandomWeights::read,
                                  RandomWeights(tensors_of(setup_.model), data_.seed)));
    }
  }

  double score(Engine& engine) const {
    ZEROTRAIN_ASSERT(held_out_);
    return mean_loss(engine, *held_out_, shape_.micro_batch);
  }

  // Returns false if the run was asked to stop early.
  bool take_step(Engine& engine, BatchPlan& plan, CheckpointWriter& writer) {
    const Clock::time_point start = Clock::now();
    const int64_t epoch = data_.position.epoch;
    const StepData batch = plan.take(data_.position, setup_.grid.data_rank);
    const StepResult result =
        engine.step(batch.micro_batches, batch.targets, observer_.stop_requested());
    const double seconds = seconds_since(start);
    steps_done_ = result.step;
    const bool last = steps_done_ == total_steps_;

    Json metrics = {{"step", result.step},
                    {"epoch", epoch},
                    {"loss", result.loss},
                    {"grad_norm", result.gradient_norm},
                    {"lr", result.learning_rate},
                    {"loss_scale", result.loss_scale},
                    {"skipped", result.skipped},
                    {"samples", batch.samples},
                    {"tokens", batch.tokens},
                    {"target_tokens", batch.targets},
                    {"step_time_s", seconds},
                    {"tokens_per_s", static_cast<double>(batch.tokens) / seconds},
                    {"peak_memory_bytes", result.peak_memory_bytes}};
    if (save_stall_) metrics["save_stall_s"] = *std::exchange(save_stall_, std::nullopt);
    if (held_out_ && (last || is_due(run_.eval_steps, steps_done_)))
      metrics["eval_loss"] = score(engine);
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
    const Clock::time_point start = Clock::now();
    StateHoldings state;
    for (const StateKind kind : kStateKinds) state[kind] = engine.unique_holdings(kind);
    writer.save({.engine = engine.progress(),
                 .data = data_,
                 .base_fingerprint = base_fingerprint_,
                 .tensors = description_.tensors},
                description_.files, std::move(state));
    save_stall_ = seconds_since(start);
  }

  void export_model(Engine& engine) const {
    ModelWriter writer(description_, OutputFolder::model_in(run_.output));
    if (job_.rank() == 0) writer.create();
    job_.barrier();
    drain_holdings(engine.unique_holdings(StateKind::kWeights),
                   std::bind_front(&TensorStore::write, writer.open()), engine.ledger());
    writer.sync();
    job_.barrier();
    if (job_.rank() == 0) writer.publish();
    job_.barrier();
  }

  Config& config_;
  const RunOptions& run_;
  Job& job_;
  Observer& observer_;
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
