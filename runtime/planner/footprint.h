// How much memory a run takes, worked out without allocating any.
#pragma once

#include <map>

#include "data/batching/batch_plan.h"
#include "engine/engine_core.h"
#include "generation/stages.h"
#include "models/language_model.h"
#include "runtime/planner/generation_work.h"
#include "runtime/pricing/hardware.h"

namespace zerotrain {

// The mean lengths of the data.
struct SampleLengths {
  int64_t sample = 2048;
  int64_t sequence = 2048;  // the mean over the tokens, since attention's time goes by that
};

// A teacher or a reference that runs beside the trained model, with the same layout.
struct FrozenWorkload {
  Architecture architecture;
  PartitionRules partition_rules;
  Tuning tuning;
  bool is_teacher = false;  // and so holds its head, and makes logits beside the trained model's
};

// The facts of a run that do not depend on its memory settings.
struct Workload {
  Architecture architecture;
  Model own_blocks;  // a user's, in place of a language model
  PartitionRules partition_rules;
  DeviceKind device;
  pricing::Hardware hardware;  // whose prices rank the settings
  int local_ranks = 1;
  int64_t nccl_correction = 0;  // added to the estimate of NCCL's buffers
  std::function<int64_t(int64_t samples)> most_tokens_in;  // null if the batches are a caller's
  SampleLengths typical;
  bool pretrained = true;
  std::optional<GenerationWork> generation;
  std::optional<FrozenWorkload> frozen;

  bool only_generates() const { return generation && !generation->is_for_steps; }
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
  int data_parallel_ranks() const { return static_cast<int>(batch.data_ranks) * grid.sequence; }
  int ranks() const { return data_parallel_ranks() * grid.tensor; }
  // A rank's micro-batches in a step. The planner takes each generated answer for a sample.
  int64_t micro_batches() const { return batch.accumulation * answers; }
  MeshOptions mesh_options() const {
    return {.grid = grid, .shard_size = zero.shard_size_in_effect(), .shards = zero.stage > 0};
  }

  Grid grid;
  ZeroOptions zero;
  Recompute recompute = Recompute::kNone;
  BatchShape batch;
  int64_t answers = 1;  // for each prompt, in a run that generates them
  Tuning tuning;
  WantedPasses wanted;
  std::optional<PassBounds> passes;  // empty until chosen, which means the minimal passes
  int64_t head_rows = 0;             // 0 until chosen
  bool precise_accumulation = true;  // false leaves out the buffers for precise accumulation
  std::optional<GenerationBounds> generation;  // empty until chosen, which means the least bounds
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

// Estimates footprints. It caches models and layouts, since a search asks about many settings.
class FootprintEstimator {
 public:
  explicit FootprintEstimator(Workload workload);

  const Workload& workload() const { return workload_; }
  // The frozen model's estimator, or null, and its settings beside a trained model's.
  FootprintEstimator* frozen() { return frozen_.get(); }
  MemorySettings settings_of_frozen(const MemorySettings& trained) const;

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

  // Because of the cache, the settings of different calls may differ only in the grid, the stage,
  // the shard size, offload, the weights that stay gathered, recomputation, the micro-batch, the
  // passes, the dtypes of the state, and whether there is an adapter or a 4-bit base.
  Footprint estimate(const MemorySettings& settings);

  // The activations of a step of single samples on the first rank's device. It needs no layout.
  int64_t least_activation_bytes(const MemorySettings& settings);

  // The first rank's blocks and layout. They throw InputError if the model cannot take the grid.
  const Model& model_for(const MemorySettings& settings);
  const Layout& layout_for(const MemorySettings& settings) { return state_for(settings, 0).layout; }
  // How a tile of `tokens` is described to one rank's blocks.
  PlannedBatch planned_batch(const MemorySettings& settings, int64_t tokens) const;

 private:
  // The grid, the tensor-parallel rank, and whether there is an adapter and a 4-bit base.
  using PartKey = std::tuple<Grid, int, bool, bool>;
  using StateKey = std::tuple<PartKey, int64_t, int64_t, int, std::optional<int>, Memory, Memory,
                              int, int64_t, bool, DType, DType, DType, bool>;
  struct RankState {
    Layout layout;
    MemoryUsage usage;
  };
  // Tensor-parallel ranks whose parameters have the same shapes take the same memory.
  using RanksAlike = std::vector<int>;

  static PartKey key_of(const MemorySettings& settings, int tensor_rank);
  int64_t most_tokens_in(int64_t samples) const;
  const Model& part_for(const MemorySettings& settings, int tensor_rank);
  const std::vector<RanksAlike>& ranks_alike(const MemorySettings& settings);
  // With `stage`, the rank has only those blocks, unsharded.
  const RankState& state_for(const MemorySettings& settings, int tensor_rank,
                             std::optional<Range> stage = {});
  // The memory of one tensor-parallel rank, and what fragmentation adds to it.
  std::pair<MemoryUsage, int64_t> usage_in_passes(const MemorySettings& settings, int tensor_rank);
  MemoryUsage usage_in_generation(const MemorySettings& settings, int tensor_rank);
  // The same in whichever phase of the work needs more, and with any frozen model.
  std::pair<MemoryUsage, int64_t> peak_usage(const MemorySettings& settings, int tensor_rank);
  void add_frozen_activations(MemoryUsage& usage, const MemorySettings& settings);
  MemoryUsage frozen_state(const MemorySettings& settings);
  int64_t overhead_for(const MemorySettings& settings, int64_t activations) const;

  Workload workload_;
  std::unique_ptr<FootprintEstimator> frozen_;
  // The first expert-parallel rank has the most experts, so only the tensor-parallel ranks vary.
  std::map<PartKey, Model> parts_;
  std::map<int, std::vector<RanksAlike>> ranks_alike_;  // by the tensor-parallel size
  std::map<StateKey, RankState> states_;
};

}  // namespace zerotrain
