// What a training run will do: its model, its data, and where in them it starts.
#pragma once

#include "runtime/output/run_options.h"
#include "runtime/setup/engine_builder.h"
#include "runtime/setup/prompter.h"
#include "runtime/training/deepspeed_state.h"
#include "runtime/training/validation.h"

namespace zerotrain {

struct TrainingData {
  Dataset training;
  std::optional<Dataset> held_out;
  std::optional<std::string> left_out;         // describes the records that were too long
  std::optional<std::string> chat_template;    // replaces the model's own template
  std::map<std::string, std::string> commits;  // each hub dataset's commit, by name
  // These two are for a run that generates. The work is that of answering every prompt once.
  std::optional<Prompter> prompter;
  GenerationWork prompts;
};

struct TrainingPlan {
  std::optional<Checkpoint> checkpoint;
  const DeepSpeedCheckpoint* deepspeed = nullptr;  // resumed in place of `checkpoint`
  DeepSpeedState deepspeed_state;
  RunPlan run;
  std::optional<RunPlan> frozen;  // of a teacher or a reference that runs in each step
  ModelDescription description;
  TrainingData data;
  DataProgress start;
  int64_t steps_done = 0;
  int64_t total_steps = 0;
  ValidationRules validation;
  Json settings;  // the settings that the run's checkpoints record

  // Whether a stop or an error interrupted the validation of the checkpoint's step.
  bool owes_validation() const { return !start.unscored_metrics.empty(); }
  bool has_given_up() const { return start.validation && validation.gives_up(*start.validation); }
  const Placement& placement() const { return run.placement; }
  const RunConfig& config() const { return run.placement.config; }
};

// Checks all input, and changes nothing. Collective.
TrainingPlan plan_training(const RunConfig& config, const RunOptions& options,
                           const std::optional<Checkpoint>& checkpoint,
                           const DeepSpeedCheckpoint* deepspeed, const EngineBuilder& builder);

// Logs the run's first lines: its model, its data and its length.
void announce(const TrainingPlan& plan, const RunOptions& options, Log& log);

}  // namespace zerotrain
