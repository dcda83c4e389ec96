// Finds the files that DeepSpeed and the Hugging Face Trainer save, and the parts of a shard.
#pragma once

#include "checkpoint/formats/torch_file.h"

namespace zerotrain {

constexpr const char* kTrainerState = "trainer_state.json";
// The Trainer writes this file only when it runs without DeepSpeed.
constexpr const char* kTrainerOptimizer = "optimizer.pt";

// The folder with the shards, if `path` is such a folder or its "latest" file names one.
std::optional<Path> find_deepspeed_checkpoint(const Path& path);

// The N of the Trainer's folder checkpoint-N.
std::optional<int> step_of_trainer_folder(const Path& folder);

// The Trainer's checkpoint-N folders in `path`, newest first; or else `path`, if DeepSpeed or the
// Trainer saved into it. They need not be complete.
std::vector<Path> list_foreign_checkpoints(const Path& path);

// One rank's file of optimizer states.
class OptimizerShard {
 public:
  explicit OptimizerShard(const Path& path) : file_(path) {}

  const TorchFile& file() const { return file_; }
  // The state of ZeRO's optimizer, which wraps one of PyTorch's.
  const PickleNode& zero() const { return file_.root()["optimizer_state_dict"]; }
  // An elastic checkpoint has no parameter groups.
  const std::vector<const PickleNode*>& parameter_groups() const;

  // The flat partitions, one for each group or, at stage 3, for each sub-group.
  const std::vector<const PickleNode*>& master_weights() const;
  // The wrapped optimizer's state for each of those partitions.
  std::vector<const PickleNode*> states() const;
  // The wrapped optimizer's count of its steps, if it keeps one.
  std::optional<double> updates() const;

 private:
  const PickleNode& wrapped() const;

  TorchFile file_;
};

// A folder of shards. Throws InputError if it is not one of ZeRO 1, 2 or 3.
class DeepSpeedFiles {
 public:
  explicit DeepSpeedFiles(Path folder);

  const Path& folder() const { return folder_; }
  bool is_stage3() const { return stage3_; }
  int data_ranks() const { return data_ranks_; }
  int tensor_ranks() const { return tensor_ranks_; }
  int64_t step() const { return step_; }

  Path model_states(int data_rank, int tensor_rank) const;
  Path optimizer_states(int data_rank, int tensor_rank) const;

  // Throws an InputError that gives the `problem`, unless the condition holds.
  void expect(bool condition, std::string_view problem) const;

 private:
  Path folder_;
  bool stage3_;
  bool bf16_;
  int data_ranks_ = 1;
  int tensor_ranks_ = 1;
  int64_t step_ = 0;
};

}  // namespace zerotrain
