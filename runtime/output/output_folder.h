#pragma once

#include <optional>

#include "core/inputs.h"
#include "core/json.h"
#include "zerotrain/observer.h"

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

  // For another command that writes a model there. If that is a run's own place, it returns the
  // run's lock. Throws InputError if a job holds that, or for the place of a checkpoint.
  static std::optional<File> claim_for_a_model(const Path& folder);

  struct Permission {
    bool overwrite = false;
    bool resume = false;  // its checkpoints, or a run cut short before any, are this run's own
    std::optional<Path> config_file;  // may be its config.json
  };

  // Creates and locks it, and only then looks in. Throws InputError if using it would destroy
  // something unasked, or something that no run wrote.
  OutputFolder(Path root, const Permission& permission);
  // Removes the folders that it made, if they are still empty.
  ~OutputFolder();

  bool holds_earlier_run() const { return holds_earlier_run_; }
  bool holds_export() const { return holds_export_; }
  // The steps that its metrics tell of, as an export records them.
  std::string history(int64_t last_step = INT64_MAX) const;
  // The last step, if that folder has a whole export of it.
  std::optional<int64_t> step_of_export(const Path& folder) const;
  // The config that the last run here resolved; null if there is none.
  Json earlier_config() const;
  // Whether that is a place of one of a run's own files.
  bool is_own_place(const Path& path) const;

  // Writes the config, and cuts the metrics back to the end of `last_step`. A config.json that the
  // run reads stays, and the record goes beside it.
  void begin(const Json& config, int64_t last_step, const Inputs& inputs);
  // Lines that cannot be written wait for the next call, and the first such draws a warning.
  void add_metrics(const Json& line, Log& log);
  void flush_metrics(Log& log);
  // Once it has begun.
  void write_report(const RunFacts& facts) const;

 private:
  void refuse_foreign_files() const;

  Path root_;
  Path created_;  // the topmost
  File lock_;
  std::optional<Path> config_file_;
  bool holds_export_ = false;
  bool holds_earlier_run_ = false;
  std::optional<File> metrics_;
  int64_t metrics_bytes_ = 0;
  std::string unwritten_;
  bool warned_ = false;
};

}  // namespace zerotrain
