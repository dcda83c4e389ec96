// A model on a grid of devices: all that is decided before the data is read.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "runtime/config/run_config.h"
#include "runtime/planner/footprint.h"

namespace zerotrain {

enum class Purpose : uint8_t { kInference, kTraining };

// One rank among others, whether or not they are running.
struct RankInfo {
  DeviceKind device;
  int rank = 0;
  int ranks = 1;
};

struct Placement {
  RunConfig config;  // with all of the below decided
  StoredModel stored;
  DeviceKind device;
  TensorParallelism parallelism;
  MeshPosition position;
  Model model;
  MemorySettings memory;
  OptimizerOptions optimizer;
  ObjectiveOptions objective;
  std::optional<AttentionChoice> attention_before;  // of the run that this one resumes

  bool trains() const { return memory.zero.training; }
  bool is_language_model() const { return !stored.architecture.model_type.empty(); }
  const std::optional<LoraOptions>& lora() const { return memory.tuning.lora; }

  // The stored weights and adapter; for what they lack, the blocks' own values or fresh ones from
  // `seed`. It reads from this.
  SliceSource starting_weights(uint64_t seed) const;

  // "llama with 134.5M parameters on 2 ranks (CPU), ZeRO stage 3, bf16".
  std::string summary() const;

  // The files and folders that the flags name for reading, and those of the model.
  Inputs inputs() const;
};

WantedPasses wanted_passes(const RunConfig& config);

// These open nothing, and throw InputError.
Placement place(RunConfig config, StoredModel stored, const RankInfo& rank_info, Purpose purpose,
                Log& log);
// For a user's own blocks, which have no folder and no architecture.
Placement place(RunConfig config, Model blocks, const RankInfo& rank_info, Purpose purpose,
                Log& log);

Placement with_token_rows(Placement placement, TokenRowIds rows);

// With other values for settings of the memory, on behalf of --auto-fit.
Placement with_changes(Placement placement, const std::vector<AnySetting>& changes);

}  // namespace zerotrain
