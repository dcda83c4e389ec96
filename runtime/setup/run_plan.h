// Everything that is decided about a run before its engine starts.
#pragma once

#include "objectives/dataset_source.h"
#include "runtime/planner/fit.h"
#include "runtime/planner/traffic.h"
#include "runtime/setup/placement.h"

namespace zerotrain {

// What is known of the work ahead. With no tokens, only the model's state and the all-gather
// buffers must fit.
struct Work {
  static Work on(const Dataset& dataset, std::optional<int64_t> total_steps = std::nullopt);
  static Work on(const GenerationWork& prompts);
  // For a run whose steps train on their own answers to some of `prompts`.
  static Work on_answers_to(GenerationWork prompts, const Placement& placement,
                            int64_t held_out_prompts, int64_t total_steps);

  std::function<int64_t(int64_t samples)> most_tokens_in;
  std::optional<int64_t> total_steps;
  std::optional<GenerationWork> generation;
  const Dataset* dataset = nullptr;  // used to suggest a --seq-len that fits
  SampleLengths typical;
  std::optional<FrozenWorkload> frozen;
};

// The memory that the ranks have free.
struct FreeMemory {
  Capacity capacity;
  int local_ranks = 1;
  int64_t nccl_correction = 0;  // NCCL's measured memory, less its estimate
  std::string device_name;      // the first rank's, so that all ranks plan alike
};

struct RunPlan {
  Placement placement;  // its config is what the run records
  EngineOptions engine;
  PassBounds passes;
  // If set in a run that does not train, the engine has only its own stage's blocks.
  std::optional<GenerationBounds> generation;

  Grouping grouping() const {
    return {placement.memory.batch, passes, *placement.config.global_batch,
            placement.position.experts.size > 1};
  }
  // Returns text such as "passes of up to 4096 tokens, in tiles of 1024".
  std::string describe_passes() const;

  // Gives the run's steps. Without a seed, the samples come in the order of the files.
  BatchPlan training_batches(const Dataset& dataset, std::optional<uint64_t> shuffle_seed) const;
  // Gives the samples in the order of the files, and many at a time.
  BatchPlan evaluation_batches(const Dataset& dataset) const;
};

// The run would fit if no sample were longer than `length`.
struct RecordsTooLong : CapacityError {
  RecordsTooLong(const std::string& explanation, int64_t fitting_length)
      : CapacityError("{}", explanation), length(fitting_length) {}

  int64_t length;
};

Workload workload_of(const Placement& placement, const Work& work, const FreeMemory& free_memory);

Verdict judge(const Placement& placement, const Work& work, const FreeMemory& free_memory,
              Seek seek);

// Judges the placement, after changing it if --auto-fit asks for that, or if it lacks only the
// memory to accumulate gradients.
Verdict judge_and_adapt(Placement& placement, const Work& work, const FreeMemory& free_memory,
                        Log& log);

// Builds the plan with the verdict's gradient accumulation dtype, pass sizes and limit on live
// parameters, whether or not the run fits.
RunPlan plan_as_judged(Placement placement, const Work& work, const Verdict& verdict, Log& log);

// Plans the run within `free_memory`, with another placement if --auto-fit needs one. Throws
// CapacityError, with the explanation, if the run does not fit.
RunPlan plan_within(const FreeMemory& free_memory, Placement placement, const Work& work, Log& log);

}  // namespace zerotrain
