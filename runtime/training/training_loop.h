// The steps of a run, with their metrics and checkpoints.
#pragma once

#include "checkpoint/saving/checkpoint_writer.h"
#include "runtime/monitor/profiler.h"
#include "runtime/output/run_output.h"
#include "runtime/setup/reference_model.h"
#include "runtime/training/automatic_saves.h"
#include "runtime/training/training_plan.h"

namespace zerotrain {

// How many of the newest checkpoints stay, beside the best.
std::optional<int64_t> checkpoints_kept(const RunConfig& config);

StopCheck stop_check(Job& job, Observer& observer);

// All of its calls that are not const are collective.
class TrainingLoop {
 public:
  struct Sources {
    BatchSource& training;
    DatasetSource* held_out;          // may be null
    const ReferenceModel& reference;  // for the checkpoints to record
  };

  TrainingLoop(const TrainingPlan& plan, Sources sources, RunOutput& output, EngineCore& engine,
               DiskReserve& reserve, Job& job, Observer& observer);

  // The validation that no earlier part of the run has done: of the starting model, and of the
  // checkpoint's step. Returns false if it is stopped.
  bool score_the_start();
  enum class End : uint8_t {
    kFinished,
    kStopped,             // on request, with a checkpoint
    kStoppedWithoutRoom,  // for one; an export will fit
  };
  // Throws DivergenceError if the weights are not fit to hand back.
  End run(Profiler& profiler);
  // Unless no step was taken, or the last is saved.
  void save_the_work();

  int64_t steps_done() const { return steps_done_; }
  const std::optional<StepResult>& last_result() const { return last_result_; }
  const std::optional<ValidationProgress>& validation() const { return data_.validation; }

 private:
  std::optional<End> take_step(Profiler& profiler);
  std::optional<End> save_if_due(const StepResult& result, bool is_best);
  End stop();
  bool automatic_save_is_due();
  // Nothing if it is stopped.
  std::optional<Json> held_out_figures(std::string_view prefix);
  // Returns whether this step is the best so far. If it is cut short, the step's metrics stay in
  // `data_` for a resume to complete.
  bool validate(Json& metrics);
  void check_ended_well();
  // Returns whether it may have taken the reserve; then it has waited for the write.
  bool save(bool automatic = false);
  void finish_saving();

  const TrainingPlan& plan_;
  Sources sources_;
  RunOutput& output_;
  Path checkpoints_;
  EngineCore& engine_;
  DiskReserve& reserve_;
  Job& job_;
  Observer& observer_;
  std::optional<int64_t> save_steps_;
  AutomaticSaves automatic_saves_;
  bool warned_of_no_room_ = false;
  CheckpointWriter writer_;
  DataProgress data_;
  int64_t steps_done_;
  int64_t last_step_;
  std::optional<int64_t> saved_step_;
  Json for_next_line_ = Json::object();  // of metrics
  std::optional<StepResult> last_result_;
};

}  // namespace zerotrain
