// Where a training run writes, and what it may do with what is there.
#pragma once

#include "runtime/config/run_config.h"

namespace zerotrain {

// What a resumed run does if its samples, or their order, differ from the checkpoint's.
enum class ChangedData : uint8_t { kRefuse, kRestart, kContinue };

struct RunOptions {
  explicit RunOptions(const RunConfig& config);

  Path checkpoints() const;
  // Whether the run resumes from a checkpoint in its own output folder, or with --resume auto.
  bool resumes_in_place() const;

  Path output;
  std::optional<std::string> resume;
  // The path of --resume, if it has DeepSpeed's or the Trainer's checkpoints. `resume` is then
  // "auto", so that the same command goes on from what the run has saved since, or else is empty
  // under --overwrite.
  std::optional<Path> foreign;
  bool overwrite;
  bool exports;
  ChangedData changed_data;
};

}  // namespace zerotrain
