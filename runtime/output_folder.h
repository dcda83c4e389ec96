#pragma once

#include <optional>

#include "core/json.h"

namespace zerotrain {

struct RunFacts;

// The folder of one run. Only rank 0 makes one.
class OutputFolder {
 public:
  static Path model_in(const Path& root) { return root / "model"; }
  static Path adapter_in(const Path& root) { return root / "adapter"; }
  static Path checkpoints_in(const Path& root) { return root / "checkpoints"; }

  struct Permission {
    bool overwrite = false;
    bool resume = false;  // its checkpoints, or a run cut short before any, are this run's own
  };

  // Throws InputError if using the folder would destroy something unasked. Changes nothing.
  static void check(const Path& root, const Permission& permission);

  // Creates the folder and locks it against other jobs.
  explicit OutputFolder(Path root);

  // Writes the config, and cuts the metrics back to the end of `last_step`.
  void begin(const Json& config, int64_t last_step);
  void add_metrics(const Json& line) const;
  // Once it has begun.
  void write_report(const RunFacts& facts) const;

 private:
  Path root_;
  File lock_;
  std::optional<File> metrics_;
};

}  // namespace zerotrain
