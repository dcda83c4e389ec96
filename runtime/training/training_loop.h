// The steps of a run, with their metrics and checkpoints.
#pragma once

#include "checkpoint/saving/checkpoint_writer.h"
#include "runtime/monitor/profiler.h"
#include "runtime/output/run_output.h"
#include "runtime/training/automatic_saves.h"
#include "runtime/training/run_sources.h"
#include "runtime/training/training_plan.h"

namespace zerotrain {

// How many of the newest checkpoints are kept, besides the best one. Empty means all.
std::optional<int64_t> checkpoints_kept(const RunConfig& config);

StopCheck stop_check(Job& job, Observer& observer);

// Runs the steps. All of its non-const calls are collective.
class TrainingLoop {
 public:
  TrainingLoop(const TrainingPlan& plan, RunSources& sources, RunOutput& output, EngineCore& engine,
               DiskReserve& reserve, Job& job, Observer& observer);

  // Runs the evaluations that an earlier part of the run has not done: that of the starting model,
  // and that of the checkpoint's step. Returns false if the run is stopped meanwhile.
  bool evaluate_at_start();
  enum class End : uint8_t {
    kFinished,
    kStopped,                   // on request, with a checkpoint
    kStoppedWithoutCheckpoint,  // on request; the disk has space only for the export
  };
  // Throws DivergenceError if the weights are not fit to export.
  End run(Profiler& profiler);
  // Saves a checkpoint after an error, unless no step was taken or the last step is saved already.
  void save_the_work();

  int64_t steps_done() const { return steps_done_; }
  const std::optional<StepResult>& last_result() const { return last_result_; }
  const std::optional<ValidationProgress>& validation() const { return data_.validation; }
  // The answers that a step generated last, on rank 0.
  const std::vector<Json>& last_completions() const { return last_completions_; }

 private:
  std::optional<End> take_step(Profiler& profiler);
  std::optional<End> save_if_due(const StepResult& result, bool is_best);
  End stop();
  bool automatic_save_is_due();
  // Returns the held-out metrics with `prefix` before each name; nothing if the run is stopped
  // meanwhile.
  std::optional<Json> held_out_metrics(std::string_view prefix);
  // Returns whether this step is the best so far. If the evaluation is interrupted, the step's
  // metrics stay in `data_` for a resume to complete.
  bool validate(Json& metrics);
  void check_ended_well();
  // Returns whether the save may have used the disk reserve, in which case it has waited for the
  // write.
  bool save(bool automatic = false);
  void finish_saving();

  const TrainingPlan& plan_;
  BatchSource& training_;
  BatchSource* held_out_;  // may be null
  RunOutput& output_;
  Path checkpoints_;
  EngineCore& engine_;
  DiskReserve& reserve_;
  Job& job_;
  Observer& observer_;
  std::optional<int64_t> save_steps_;
  AutomaticSaves automatic_saves_;
  bool warned_of_full_disk_ = false;
  CheckpointWriter writer_;
  DataProgress data_;
  int64_t steps_done_;
  int64_t last_step_;
  std::optional<int64_t> saved_step_;
  Json for_next_line_ = Json::object();  // values to add to the next line of metrics
  std::optional<StepResult> last_result_;
  std::vector<Json> last_completions_;
};

}  // namespace zerotrain
