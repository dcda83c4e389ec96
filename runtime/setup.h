#pragma once

#include "checkpoint/stored_model.h"
#include "data/batch_plan.h"
#include "data/readers.h"
#include "runtime/engine.h"

namespace zerotrain {

enum class Purpose : uint8_t { kInference, kTraining, kTrainingFromScratch };

// What every command starts with: this rank's device, the model's description, and the headers of
// its weights, all checked. Construction is collective and loads no weight.
struct Setup : StoredModel {
  Setup(Config& config, Job& job, Purpose purpose, Log& log);

  // The files of a flag, tokenised for this model.
  TokenizedData read_data(Config& config, std::string_view flag, Log& log) const;

  // The stored weights and adapter, and fresh values from `seed` for what they lack.
  SliceSource starting_weights(uint64_t seed) const;

  // An engine with the weights loaded and no gradients or optimizer.
  std::unique_ptr<Engine> inference_engine(Job& job, Log& log) const;

  std::string summary() const;

  std::unique_ptr<Device> device;
  TensorParallelism parallelism;
  GridPosition grid;
  std::optional<std::string> chat_template;  // from --chat-template
  Tuning tuning;
  Model model;
  EngineOptions engine_options;
};

// --seq-len.
int64_t read_max_length(Config& config, const Architecture& architecture);

// "llama with 134.5M parameters on 2 ranks (CPU), ZeRO stage 3, bf16".
std::string summary_of(const Architecture& architecture, const Model& model,
                       const GridPosition& grid, const DeviceKind& device, const ZeroOptions& zero);

// The mean loss over a dataset. Collective.
double mean_loss(Engine& engine, const Dataset& dataset, int64_t micro_batch);

}  // namespace zerotrain
