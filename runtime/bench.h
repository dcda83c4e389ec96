// Trains a model shape from random weights on each of several layouts, and measures it.
#pragma once

#include "core/json.h"
#include "core/log.h"
#include "runtime/launcher.h"

namespace zerotrain {

struct BenchRequest {
  std::string shape = "135m";  // a preset, or a model's folder or hub name
  // Every combination is run.
  std::vector<int64_t> stages = {3};
  std::vector<int64_t> ranks = {1};
  std::vector<int64_t> tensor_sizes = {1};
  std::vector<std::string> offloads = {"none"};

  int64_t micro_batch = 1;
  int64_t accumulation = 1;
  int64_t length = 1024;
  int64_t steps = 5;
  int64_t warm_up_steps = 2;
  std::vector<std::string> train_flags;
};

std::vector<std::string> bench_preset_names();
// "none", "optimizer", "all" and "nvme".
std::vector<std::string> bench_offload_names();

// `launch` names the program whose `train` is run. Returns a row for each layout; one that does not
// fit says so.
Json bench(const BenchRequest& request, const Launch& launch, Log& log);

}  // namespace zerotrain
