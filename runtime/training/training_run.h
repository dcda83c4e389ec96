#pragma once

#include "runtime/training/run_sources.h"
#include "runtime/training/training_loop.h"
#include "zerotrain/commands.h"

namespace zerotrain {

// A training run, from its plan to its export. The constructor checks all input and changes
// nothing. It and `run` are collective.
class TrainingRun {
 public:
  // Only rank 0 has a `folder`. At most one of `checkpoint` and `deepspeed` is given, and
  // `deepspeed` must outlive the run.
  TrainingRun(const RunConfig& config, const RunOptions& options,
              const std::optional<Checkpoint>& checkpoint, const DeepSpeedCheckpoint* deepspeed,
              const Rewards& rewards, OutputFolder* folder, Job& job, Observer& observer);

  TrainingOutcome run();

 private:
  std::unique_ptr<EngineCore> start_engine() const;
  void protect_checkpoints_in_use() const;
  [[noreturn]] void stop_before_training();
  TrainingOutcome train_and_export(TrainingLoop& loop, Profiler& profiler, EngineCore& engine);
  TrainingOutcome complete_finished_run();
  void go_back_to_the_best(const std::optional<ValidationProgress>& validation, EngineCore& engine);
  TrainingOutcome write_export(EngineCore& engine);
  void write_report(const std::string& status, const TrainingLoop& loop, const Profiler& profiler);
  void release_reserve();

  const RunOptions& options_;
  Job& job_;
  Observer& observer_;
  ProfilerOptions profiling_;
  RunOutput::Reporting reporting_;
  EngineBuilder builder_;
  TrainingPlan plan_;
  RunSources sources_;
  RunOutput output_;
  RunOutput::Completion completion_ = RunOutput::Completion::kUnfinished;
  std::optional<DiskReserve> reserve_;
};

}  // namespace zerotrain
