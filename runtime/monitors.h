// DeepSpeed's `tensorboard` and `csv_monitor`, with its names, and samples for the x axis.
#pragma once

#include "runtime/config.h"
#include "runtime/event_file.h"

namespace zerotrain {

struct MonitorOptions {
  // A section without an `output_path` writes under `output`.
  MonitorOptions(Config& config, const Path& output);

  std::optional<Path> tensorboard;
  std::optional<Path> csv;
  int64_t steps_per_print;
};

// Only rank 0 makes one.
class Monitors {
 public:
  // What they hold of the steps after `last_step` goes.
  Monitors(const MonitorOptions& options, int64_t samples_a_step, int64_t last_step);

  void add(const Json& metrics);

 private:
  void add_row(const std::string& name, int64_t samples, double value);

  std::optional<Path> csv_folder_;
  int64_t samples_a_step_;
  std::optional<EventFile> events_;
  std::map<std::string, File> tables_;
};

}  // namespace zerotrain
