// All that a checkpoint of DeepSpeed, and the Trainer's folder around it, tell besides tensors.
#pragma once

#include "checkpoint/formats/deepspeed_files.h"
#include "zero/loss_scaler.h"

namespace zerotrain {

// The optimizer's settings for one group of parameters, as they are for the next step.
struct DeepSpeedGroup {
  std::optional<double> learning_rate;
  std::optional<double> weight_decay;
  std::optional<double> beta1;
  std::optional<double> beta2;
  std::optional<double> epsilon;
  std::optional<double> momentum;
};

struct DeepSpeedProgress {
  int64_t step = 0;
  int64_t updates = 0;                           // the steps that were not skipped
  int64_t nominal_samples = 0;                   // the sum of the steps' train_batch_size
  std::optional<LossScaler::State> loss_scaler;  // if the scale was dynamic

  int64_t data_ranks = 1;
  int64_t train_batch_size = 1;  // counts every rank, also under tensor parallelism
  int64_t step_samples = 1;
  int64_t micro_batch = 1;

  std::string optimizer;                 // as OptimizerOptions names it
  std::vector<std::string> moment_keys;  // the names of its first and second moments
  std::vector<DeepSpeedGroup> groups;
  std::optional<double> gradient_clipping;
  std::optional<DType> dtype;  // the compute dtype

  // Only the Trainer records these.
  std::optional<double> epochs_done;
  std::optional<int64_t> total_steps;
};

// Throws InputError for damaged files, and for an optimizer that zerotrain does not have.
DeepSpeedProgress read_deepspeed_progress(const DeepSpeedFiles& files);

}  // namespace zerotrain
