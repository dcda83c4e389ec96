// A model on a mesh of devices: everything that is decided before the data is read.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "runtime/config/run_config.h"
#include "runtime/planner/footprint.h"

namespace zerotrain {

enum class Purpose : uint8_t { kInference, kTraining };

// A rank's device and its place in the job. The job need not be running.
struct RankInfo {
  DeviceKind device;
  int rank = 0;
  int ranks = 1;
};

struct Placement {
  RunConfig config;  // with the settings behind the other fields decided
  StoredModel stored;
  DeviceKind device;
  MeshPosition position;
  PartitionRules partition_rules;
  Model model;
  MemorySettings memory;
  OptimizerOptions optimizer;
  ObjectiveOptions objective;
  std::optional<AttentionChoice> attention_before;          // the resumed run's attention kernel
  std::optional<std::array<int64_t, 3>> generation_before;  // see DataProgress::generation

  bool trains() const { return memory.zero.training; }
  bool is_language_model() const { return !stored.architecture.model_type.empty(); }
  const std::optional<LoraOptions>& lora() const { return memory.tuning.lora; }

  // Whether a second model runs in each step. Under LoRA, the reference is the model without its
  // adapters, unless other weights train too.
  bool needs_frozen_model() const {
    const bool has_base = lora() && lora()->saved_modules.empty() && !config.reference.given();
    return objective.traits().takes_teacher || (objective.has_kl_term() && !has_base);
  }

  PipelinePosition pipeline_position() const { return PipelinePosition::of(position, memory.zero); }
  // This rank's stage.
  Range blocks_in_generation() const {
    const MeshView stages = pipeline_position().stages;
    return blocks_of_stages(model, stages.size)[stages.rank];
  }

  // Reads the stored weights and adapter. Tensors that they lack get the blocks' own values, or
  // fresh ones from `seed`. This placement must outlive the source.
  SliceSource starting_weights(uint64_t seed) const;

  struct ParameterCounts {
    int64_t all = 0;
    int64_t trained = 0;
  };
  ParameterCounts parameter_counts() const;

  // Returns text such as "llama with 134.5M parameters on 2 ranks (CPU), ZeRO stage 3, bf16".
  std::string summary() const;

  // The files and folders that the flags name for reading, and those of the model.
  Inputs inputs() const;
};

WantedPasses wanted_passes(const RunConfig& config);

// Places a stored model. It opens no file, and throws InputError for settings that cannot be used.
Placement place(RunConfig config, StoredModel stored, const RankInfo& rank_info, Purpose purpose,
                Log& log);
// Places a user's own blocks, which have no folder and no architecture. Throws InputError.
Placement place(RunConfig config, Model blocks, const RankInfo& rank_info, Purpose purpose,
                Log& log);

Placement with_token_rows(Placement placement, TokenRowIds rows);

// Returns the placement with the changes that --auto-fit makes.
Placement with_changes(Placement placement, const std::vector<AnySetting>& changes);

}  // namespace zerotrain
