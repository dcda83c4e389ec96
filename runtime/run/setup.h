#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/stored_model.h"
#include "data/batch_plan.h"
#include "runtime/engine/engine_core.h"
#include "runtime/run/data_source.h"

namespace zerotrain {

enum class Purpose : uint8_t { kInference, kTraining, kTrainingFromScratch, kPlanning };

// What every command starts with: this rank's device, the model's description, and the headers of
// its weights, all checked. Construction is collective and loads no weight.
struct Setup : StoredModel {
  Setup(Config& config, Job& job, Purpose purpose, Log& log, const Checkpoint* resumed = nullptr);
  // For a user's own blocks, which have no folder and no architecture.
  Setup(Config& config, Job& job, Model blocks, Purpose purpose, Log& log);

  // The stored weights and adapter; for what they lack, the blocks' own values or fresh ones from
  // `seed`. It reads from this.
  SliceSource starting_weights(uint64_t seed) const;

  void train_token_rows(TokenRowIds rows);

  // An engine with the weights loaded and no gradients or optimizer.
  std::unique_ptr<EngineCore> inference_engine(Job& job, Log& log) const;

  std::string summary() const;

  std::vector<int> host_cores;  // before this rank was bound to its share of them
  std::unique_ptr<Device> device;
  TensorParallelism parallelism;
  GridPosition grid;
  Tuning tuning;
  Model model;
  EngineOptions engine_options;
};

// --model and --adapter. From scratch and for planning, without the weights. The base is taken as
// the run of `resumed` took it. Collective.
StoredModel open_model(Config& config, Job& job, Purpose purpose, Log& log,
                       const Checkpoint* resumed = nullptr);

// The files and folders that the flags name for reading, and those of the model.
Inputs inputs_of(Config& config, const StoredModel& model);

// "llama with 134.5M parameters on 2 ranks (CPU), ZeRO stage 3, bf16".
std::string summary_of(const Architecture& architecture, const Model& model,
                       const GridPosition& grid, const DeviceKind& device, const ZeroOptions& zero);

// The mean loss over a dataset. Collective.
double mean_loss(EngineCore& engine, const Dataset& dataset, int64_t micro_batch);

}  // namespace zerotrain
