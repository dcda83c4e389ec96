// The steps of a run, with their metrics and checkpoints.
#pragma once

#include "checkpoint/checkpoint_writer.h"
#include "runtime/monitor/profiler.h"
#include "runtime/run/disk_room.h"
#include "runtime/run/training_plan.h"

namespace zerotrain {

// Where each step's metrics go. Its calls do not throw for a full disk.
struct MetricsSink {
  std::function<void(const Json& metrics)> add;
  std::function<void()> flush;
};

// All of its calls that are not const are collective.
class TrainingLoop {
 public:
  TrainingLoop(const TrainingPlan& plan, const Path& checkpoints, EngineCore& engine,
               DiskReserve& reserve, MetricsSink metrics, Job& job, Observer& observer);

  double held_out_loss();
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

 private:
  std::optional<End> take_step(const BatchPlan& batches, Profiler& profiler);
  void check_ended_well();
  // Returns whether it took the reserve.
  bool save();
  void finish_saving();

  const TrainingPlan& plan_;
  Path checkpoints_;
  EngineCore& engine_;
  DiskReserve& reserve_;
  MetricsSink metrics_;
  Job& job_;
  Observer& observer_;
  std::optional<int64_t> save_steps_;
  std::optional<int64_t> eval_steps_;
  CheckpointWriter writer_;
  DataProgress data_;
  int64_t steps_done_;
  std::optional<int64_t> saved_step_;
  std::optional<double> save_stall_;  // for the next line of metrics
  std::optional<StepResult> last_result_;
};

}  // namespace zerotrain
