#pragma once

#include "checkpoint/pretrained.h"
#include "data/batch_plan.h"
#include "runtime/engine.h"

namespace zerotrain {

// What every command starts with: this rank's device, the model's description, and the headers of
// its weights, all checked. Construction is collective and loads no weight.
struct Setup {
  Setup(Config& config, Job& job, bool from_scratch, Log& log);

  // The files of a flag, tokenised for this model.
  Dataset read_data(Config& config, std::string_view flag, Log& log) const;

  // An engine with the weights loaded and no gradients or optimizer.
  std::unique_ptr<Engine> inference_engine(Job& job, Log& log) const;

  // "llama with 134.5M parameters on 2 ranks (CPU), ZeRO stage 3, bf16".
  std::string summary() const;

  std::unique_ptr<Device> device;
  Path folder;  // holds config.json and the tokenizer
  Architecture architecture;
  GridPosition grid;
  Model model;
  std::optional<PretrainedWeights> weights;  // none from scratch
  EngineOptions engine_options;
};

SliceSource source_of(const TensorStore& store);

// The mean loss over a dataset. Collective.
double mean_loss(Engine& engine, const Dataset& dataset, int64_t micro_batch);

}  // namespace zerotrain
