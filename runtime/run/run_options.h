#pragma once

#include <cstdint>

#include "runtime/config/config.h"

namespace zerotrain {

// Where a resumed run goes on if its samples, or their order, are no longer the checkpoint's.
enum class ChangedData : uint8_t { kRefuse, kRestart, kContinue };

// The flags that shape a training run itself.
struct RunOptions {
  explicit RunOptions(Config& config);

  Path checkpoints() const;
  // Whether what the output folder holds is this run's own past.
  bool resumes_in_place() const;

  Path output;
  std::optional<std::string> resume;
  bool overwrite;
  ChangedData changed_data;
  bool from_scratch;
  bool shuffle;
  bool exports;
  bool has_eval_data;
  std::optional<int64_t> save_steps;
  std::optional<int64_t> keep_last;
  std::optional<int64_t> eval_steps;
};

}  // namespace zerotrain
