#pragma once

#include "runtime/monitor/monitors.h"
#include "runtime/monitor/report.h"
#include "runtime/monitor/trackers.h"
#include "runtime/output/disk_space.h"
#include "runtime/output/output_folder.h"
#include "runtime/output/run_options.h"
#include "runtime/setup/run_plan.h"

namespace zerotrain {

// Where a run stands when it starts.
struct RunCourse {
  int64_t last_step() const { return std::max(steps_done, total_steps); }

  bool has_checkpoint = false;  // one of zerotrain's; the steps done may also be DeepSpeed's
  int64_t steps_done = 0;
  int64_t total_steps = 0;
  int64_t samples_done = 0;      // the sum of those steps' batch sizes
  bool owes_validation = false;  // the validation of the checkpoint's step was interrupted

  // The size and number of the checkpoints that are still to be written, and how many are kept.
  int64_t checkpoint_bytes = 0;
  int64_t saves = 0;
  std::optional<int64_t> keep_last;
};

// The policy for a training run's output folder: what the run may replace there, whether it is
// finished already, and what it writes when. Every rank makes one and calls it alike, but only rank
// 0 has the `folder`, and the others leave the files to it.
class RunOutput {
 public:
  // Where else the metrics go. Making it checks the settings, so that can come before any download.
  struct Reporting {
    Reporting(const RunConfig& config, const Path& output)
        : monitors(config, output), trackers(config) {}

    MonitorOptions monitors;
    TrackerOptions trackers;
  };

  enum class Completion : char {
    kUnfinished = 'u',
    kTrained = 't',  // all steps are taken, but the export is missing or is of an earlier step
    kExported = 'e',
  };

  // `options`, `plan` and `folder` must outlive this object. The constructor changes no file.
  RunOutput(const RunOptions& options, Reporting reporting, OutputFolder* folder,
            const RunPlan& plan, ModelDescription exported, const RunCourse& course, Job& job,
            Observer& observer);

  const RunOptions& options() const { return options_; }
  const Path& export_folder() const { return export_folder_; }
  DiskNeeds disk_needs() const;

  // Throws InputError if the run would replace something that it reads or that no run wrote, and
  // CapacityError if its results do not fit the disk. Collective.
  Completion check(const std::optional<Path>& trace) const;
  // Returns why the export cannot be written, if a file was put in its way after `check`.
  // Collective.
  std::optional<std::string> obstacle_to_export() const;

  // Moves aside the checkpoints after the run's own steps, records the config and starts the
  // monitors.
  void begin();
  // `add_metrics` and `flush_metrics` do not throw for a full disk. `samples` is the sum of the
  // batch sizes so far.
  void add_metrics(const Json& metrics, int64_t samples);
  void flush_metrics();
  // Under --log-completions, the lines are written with the next metrics.
  void add_completions(std::span<const Json> lines);

  // Writes the export unless --no-export is given, and removes the exports of earlier runs.
  // `free_disk_space` is called if the disk fills. Collective.
  void write_export(EngineCore& engine, const std::function<void()>& free_disk_space);
  // Removes the checkpoints that were saved only in case the run was killed.
  void remove_recovery_files() const;
  // A failure is only a warning, since the run has its result or its own error already.
  void write_report(const RunFacts& facts) const;
  // Tells wandb and MLflow how the run ended. Without this call they mark it as failed.
  void finish_tracking(std::string_view ending);

 private:
  const RunConfig& config() const { return plan_.placement.config; }
  // How many of the steps in this folder belong to the run that is being resumed.
  int64_t own_steps() const {
    return options_.resumes_in_place() && course_.has_checkpoint ? course_.steps_done : 0;
  }
  std::vector<Path> earlier_exports() const;
  Completion check_folder(const std::optional<Path>& trace) const;
  std::optional<int64_t> check_earlier_export() const;
  void check_export() const;
  void check_other_files(const std::optional<Path>& trace) const;

  const RunOptions& options_;
  OutputFolder* folder_;
  const RunPlan& plan_;
  ModelDescription exported_;
  RunCourse course_;
  Job& job_;
  Observer& observer_;
  Path export_folder_;
  Inputs inputs_;
  Reporting reporting_;
  std::optional<Monitors> monitors_;
  std::optional<Trackers> trackers_;
};

// A finished run may have removed its checkpoint, and with it the settings that `--resume auto`
// alone would take. This returns such a run's export. Only rank 0 has a `folder`. Collective.
std::optional<Path> export_of_finished_run(const RunConfig& given, const OutputFolder* folder,
                                           Job& job);

}  // namespace zerotrain
