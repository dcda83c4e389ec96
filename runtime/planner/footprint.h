// How much memory a run takes, worked out without allocating any.
#pragma once

#include <map>

#include "data/batching/batch_plan.h"
#include "engine/engine_core.h"
#include "models/language_model.h"

namespace zerotrain {

// The facts of a run that do not depend on its memory settings.
struct Workload {
  Architecture architecture;
  Model own_blocks;  // a user's, in place of a language model
  TensorParallelism parallelism;
  DeviceKind device;
  int local_ranks = 1;
  int64_t nccl_correction = 0;  // added to the estimate of NCCL's buffers
  std::function<int64_t(int64_t samples)> most_tokens_in;  // null if the batches are a caller's
  bool pretrained = true;
  bool generates = false;  // and so needs a KV cache
};

// The sizes that --pass-tokens, --tile-tokens and --head-rows give, or that a checkpoint recorded.
struct WantedPasses {
  std::optional<int64_t> tokens;
  std::optional<int64_t> tile_tokens;
  std::optional<int64_t> head_rows;
};

// How many micro-batches a rank evaluates between two synchronisations.
constexpr int64_t kEvaluatedAtOnce = 256;

// The settings that decide how much memory a run takes.
struct MemorySettings {
  ZeroOptions zero;
  Recompute recompute = Recompute::kNone;
  BatchShape batch;
  Tuning tuning;
  WantedPasses wanted;
  std::optional<PassBounds> passes;  // empty until chosen, which means the minimal passes
  int64_t head_rows = 0;             // 0 until chosen
  bool precise_accumulation = true;  // false leaves out the buffers for precise accumulation
};

struct Footprint {
  MemoryUsage rank;      // of the rank that needs the most, with its activations
  int64_t overhead = 0;  // on its device: the CUDA context and libraries, or a CPU's working space
  int64_t nccl_bytes = 0;  // the part of `overhead` that is NCCL's
  int64_t device_bytes = 0;
  // Totals over all ranks of one host. A CPU rank's device memory counts as host memory.
  int64_t host_bytes = 0;
  int64_t pinned_bytes = 0;
  int64_t disk_bytes = 0;
};

// A GPU's allowance for the CUDA context and the libraries' code.
constexpr int64_t kContextBytes = int64_t{1} << 30;

// Allowances for the memory that a rank uses before it has a model. A footprint includes them.
int64_t idle_device_bytes(const DeviceKind& device);
int64_t idle_host_bytes(const DeviceKind& device);

MeshOptions mesh_options_for(const ZeroOptions& zero, int tensor_size);

// Estimates footprints. It caches models and layouts, since a search asks about many settings.
class FootprintEstimator {
 public:
  explicit FootprintEstimator(Workload workload) : workload_(std::move(workload)) {}

  const Workload& workload() const { return workload_; }

  // The most tokens that a rank can have in a step.
  int64_t step_tokens(const MemorySettings& settings) const;
  // The smallest pass and tile: a micro-batch of the longest samples, unless the flags ask for
  // less.
  PassBounds minimal_passes(const MemorySettings& settings) const;
  // The size above which a tile is no faster.
  int64_t ample_tile_tokens(const MemorySettings& settings);
  // The head's chunk size, once chosen. Until then it is 0, or --head-rows up to the head's
  // default.
  int64_t head_rows_of(const MemorySettings& settings) const;
  // Whether a step may take several passes.
  bool accumulates(const MemorySettings& settings) const;

  // Because of the cache, the settings of different calls may differ only in the stage, the shard
  // size, offload, the weights that stay gathered, recomputation, the micro-batch, the passes, the
  // dtypes of the state, and whether there is an adapter or a 4-bit base.
  Footprint estimate(const MemorySettings& settings);

 private:
  using TuningKey = std::pair<bool, bool>;
  using StateKey = std::tuple<TuningKey, int, std::optional<int>, Memory, Memory, int64_t, bool,
                              DType, DType, DType, bool>;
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
