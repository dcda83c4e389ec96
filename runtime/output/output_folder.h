#pragma once

#include <optional>

#include "core/inputs.h"
#include "runtime/output/step_log.h"

namespace zerotrain {

struct RunFacts;

// The folder of one run, locked against other jobs. Only rank 0 makes one.
class OutputFolder {
 public:
  static Path model_in(const Path& root) { return root / "model"; }
  static Path adapter_in(const Path& root) { return root / "adapter"; }
  static Path export_in(const Path& root, bool is_adapter) {
    return is_adapter ? adapter_in(root) : model_in(root);
  }
  static Path checkpoints_in(const Path& root) { return root / "checkpoints"; }
  static Path metrics_in(const Path& root) { return root / "metrics.jsonl"; }
  static Path completions_in(const Path& root) { return root / "completions.jsonl"; }

  // For a command other than `train` that writes a model to `folder`. If that is a run's export
  // folder, this returns the run's lock. Throws InputError if a job holds the lock, or if `folder`
  // is inside a checkpoint or would be taken for one.
  static std::optional<File> claim_for_a_model(const Path& folder);

  struct Permission {
    bool overwrite = false;
    // The folder's checkpoints, or the files of a run that ended before any, are this run's own.
    bool resume = false;
    std::optional<Path> config_file;  // --config, which may be the folder's config.json
  };

  // Creates and locks the folder, and only then looks inside. Throws InputError if the run would
  // replace an earlier run without permission, or a file that no run wrote.
  OutputFolder(Path root, const Permission& permission);
  // Removes the folders that the constructor created, if they are still empty.
  ~OutputFolder();

  bool holds_earlier_run() const { return holds_earlier_run_; }
  bool holds_export() const { return holds_export_; }
  std::optional<int64_t> first_logged_step() const;
  // The last logged step, and a checksum of the losses and learning rates up to it. An export
  // records this string.
  std::string history(int64_t last_step = INT64_MAX) const;
  // Returns the run's last logged step, if `folder` has a complete export of that step.
  std::optional<int64_t> step_of_export(const Path& folder) const;
  // The config that the last run here resolved; null if there is none.
  Json earlier_config() const;
  // Whether `path` is, or lies inside, one of the files and folders that a run writes here.
  bool is_own_place(const Path& path) const;

  // Records the config, and truncates the metrics after `last_step`. If the run reads this folder's
  // config.json, that file stays and the record goes to config.resolved.json.
  void begin(const Json& config, int64_t last_step, const Inputs& inputs);
  // Truncates an earlier run's completions after `last_step`, whether or not this run logs any.
  void begin_completions(bool is_wanted, int64_t last_step);
  // Throws InputError if logging completions would replace a file that no run wrote.
  void check_completions() const;
  void add_metrics(const Json& line, Log& log);
  // The lines are written with the next metrics.
  void add_completions(std::span<const Json> lines);
  void flush_metrics(Log& log);
  // Call this only after `begin`.
  void write_report(const RunFacts& facts) const;

 private:
  void refuse_foreign_files() const;

  Path root_;
  Path created_;  // the topmost folder that the constructor created
  File lock_;
  std::optional<Path> config_file_;
  bool holds_export_ = false;
  bool holds_earlier_run_ = false;
  std::optional<StepLog> metrics_;
  std::optional<StepLog> completions_;
};

}  // namespace zerotrain
