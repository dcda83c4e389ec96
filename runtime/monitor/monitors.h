// DeepSpeed's `tensorboard` and `csv_monitor`, with DeepSpeed's tags and with samples as the x
// axis.
#pragma once

#include "runtime/config/run_config.h"
#include "runtime/monitor/event_file.h"

namespace zerotrain {

struct MonitorOptions {
  // A section without an `output_path` writes in the run's folder.
  MonitorOptions(const RunConfig& config, Path run_folder);

  Path output;
  std::optional<Path> tensorboard;
  std::optional<Path> csv;
};

// Writes the metrics on rank 0. A monitor that fails logs a warning and is turned off.
class Monitors {
 public:
  // How this run relates to an earlier run in the same folder.
  enum class Earlier : uint8_t {
    kNone,
    kContinued,  // the earlier run's points after `samples_done` are removed
    kReplaced,   // its files are removed, but only in the run's folder: others may be shared
  };

  Monitors(const MonitorOptions& options, int64_t samples_done, Earlier earlier, Log& log);

  // `samples` is the sum of the batch sizes up to this step.
  void add(const Json& metrics, int64_t samples);

 private:
  void add_row(const std::string& name, int64_t samples, double value);
  template <class Monitor>
  void unless_it_fails(std::optional<Monitor>& monitor, const std::function<void()>& write);

  Log& log_;
  std::optional<Path> csv_folder_;
  std::optional<EventFile> events_;
  std::map<std::string, File> tables_;
};

}  // namespace zerotrain
