// Where a training run writes, and what it may do with what is there.
#pragma once

#include "runtime/config/run_config.h"

namespace zerotrain {

// Where a resumed run goes on if its samples, or their order, are no longer the checkpoint's.
enum class ChangedData : uint8_t { kRefuse, kRestart, kContinue };

struct RunOptions {
  explicit RunOptions(const RunConfig& config);

  Path checkpoints() const;
  // Whether what the output folder holds is this run's own past.
  bool resumes_in_place() const;

  Path output;
  std::optional<std::string> resume;
  bool overwrite;
  bool exports;
  ChangedData changed_data;
};

}  // namespace zerotrain
