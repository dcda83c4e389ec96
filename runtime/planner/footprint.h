// How much memory a run takes, worked out without allocating any.
#pragma once

#include <map>

#include "data/batching/batch_plan.h"
#include "engine/engine_core.h"
#include "models/language_model.h"

namespace zerotrain {

// What a run is, whatever its placement.
struct Workload {
  Architecture architecture;
  Model own_blocks;  // a user's, in place of a language model
  TensorParallelism parallelism;
  DeviceKind device;
  int local_ranks = 1;
  int64_t nccl_correction = 0;  // is added to the estimate of NCCL's buffers
  std::function<int64_t(int64_t samples)> most_tokens_in;  // null if the batches are a caller's
  bool pretrained = true;
  bool generates = false;  // and so keeps keys and values
};

// The bounds that a run was given, or had before its resume.
struct WantedPasses {
  std::optional<int64_t> tokens;
  std::optional<int64_t> tile_tokens;
  std::optional<int64_t> head_rows;
};

// A rank's samples between two waits of an evaluation, in micro-batches.
constexpr int64_t kEvaluatedAtOnce = 256;

// The settings that decide how much memory it takes.
struct MemorySettings {
  ZeroOptions zero;
  Recompute recompute = Recompute::kNone;
  BatchShape batch;
  Tuning tuning;
  WantedPasses wanted;
  std::optional<PassBounds> passes;  // until they are chosen, the least
  int64_t head_rows = 0;             // until they are chosen
  bool long_sums = true;             // false leaves out all that keeps long sums exact
};

struct Footprint {
  MemoryUsage rank;      // the worst rank's, with its activations
  int64_t overhead = 0;  // on its device: the CUDA context and libraries, or a CPU's working space
  int64_t nccl_bytes = 0;  // of the overhead
  int64_t device_bytes = 0;
  // Of all the ranks of one host. A CPU rank's device is part of the host.
  int64_t host_bytes = 0;
  int64_t pinned_bytes = 0;
  int64_t disk_bytes = 0;
};

// A GPU's allowance for the CUDA context and the libraries' code.
constexpr int64_t kContextBytes = int64_t{1} << 30;

// What a rank takes before it has a model. It is an allowance, and part of a footprint.
int64_t idle_device_bytes(const DeviceKind& device);
int64_t idle_host_bytes(const DeviceKind& device);

MeshOptions mesh_options_for(const ZeroOptions& zero, int tensor_size);

// Remembers its models and layouts, since a search asks about many settings.
class FootprintEstimator {
 public:
  explicit FootprintEstimator(Workload workload) : workload_(std::move(workload)) {}

  const Workload& workload() const { return workload_; }

  // The most that a rank can have in a step.
  int64_t step_tokens(const MemorySettings& settings) const;
  // What the micro-batch takes with the longest samples, unless less is wanted.
  PassBounds least_passes(const MemorySettings& settings) const;
  // As chosen; until then, fewer than the head's own if that is wanted.
  int64_t head_rows_of(const MemorySettings& settings) const;
  // Whether a step may take several passes.
  bool accumulates(const MemorySettings& settings) const;

  // The settings of all calls may differ only in the stage, the shard size, the places, the weights
  // that stay gathered, recomputation, the micro-batch, the passes, the state's types, and whether
  // there is an adapter or a 4-bit base.
  Footprint estimate(const MemorySettings& settings);

 private:
  using TuningKey = std::pair<bool, bool>;
  using StateKey = std::tuple<TuningKey, int, std::optional<int>, Memory, Memory, int64_t, bool,
                              DType, DType, DType>;
  struct RankState {
    MemoryUsage usage;
    int first_trained_block = 0;
  };

  int64_t most_tokens_in(int64_t samples) const;
  const std::vector<Model>& models_for(const Tuning& tuning);
  const std::vector<RankState>& states_for(const MemorySettings& settings);
  int64_t overhead_for(const MemorySettings& settings, int64_t activations) const;

  Workload workload_;
  // A model and a state for each tensor-parallel rank.
  std::map<TuningKey, std::vector<Model>> models_;
  std::map<StateKey, std::vector<RankState>> states_;
};

}  // namespace zerotrain
