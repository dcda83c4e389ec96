// The one way from settings to a running engine, for every command and the API:
//
//   RunConfig --place--> Placement --plan--> RunPlan --start--> EngineCore
#pragma once

#include "checkpoint/saving/checkpoint.h"
#include "runtime/launch/rank_choice.h"
#include "runtime/setup/run_plan.h"

namespace zerotrain {

enum class StoredParts : uint8_t { kAll, kNoWeights };

// Opens --model and --adapter. On a resume, the base has the revision and the tied head that it had
// in the checkpoint's run. Collective.
StoredModel open_model(const RunConfig& config, StoredParts parts, Job& job, Log& log,
                       const Checkpoint* resumed = nullptr);

// Grows the vocabulary for --add-tokens, or for a tokenizer that was extended beforehand.
StoredModel with_new_tokens(StoredModel model, const RunConfig& config, Log& log,
                            const Checkpoint* resumed = nullptr);

// Opens --teacher, or else --reference or --model with the tokens that training adds. Collective.
StoredModel open_frozen_model(RunConfig config, StoredParts parts, Job& job, Log& log);

// Places that model for inference, with the trained model's layout and dtype. It opens no file.
Placement place_beside(const Placement& trained, StoredModel frozen);

// The builder holds this rank's device, so it must outlive its engines. All of its calls are
// collective.
class EngineBuilder {
 public:
  EngineBuilder(const RunConfig& config, Job& job, Log& log);

  Job& job() const { return job_; }
  Log& log() const { return log_; }
  Device& device() const { return *rank_.device; }
  const std::vector<int>& host_cores() const { return rank_.host_cores; }

  // Each `place` checks that the ranks have the same model, and reads only the headers of its
  // weight files.
  Placement place(Purpose purpose, const Checkpoint* resumed = nullptr) const;
  Placement place(Purpose purpose, Model own_blocks) const;
  // Opens the frozen model, and places it beside the trained one.
  Placement place_frozen(const Placement& trained) const;

  // Plans the run within the memory that the ranks have free.
  RunPlan plan(Placement placement, const Work& work) const;

  // The bounds of a generator on an engine that runs already. Throws CapacityError.
  GenerationBounds plan_generation(const Placement& placement, const GenerationWork& work,
                                   EngineCore& engine) const;

  // Builds the engine, and loads the starting weights or all of the checkpoint's state.
  std::unique_ptr<EngineCore> start(const RunPlan& plan, const Checkpoint* resumed = nullptr) const;
  // Builds the engine, and has `load` fill its state.
  using Loader = std::function<void(EngineCore&)>;
  std::unique_ptr<EngineCore> start_with(const RunPlan& plan, const Loader& load) const;
  // Like `start` for a frozen model, which shares the connections of the engine that started last.
  std::unique_ptr<EngineCore> start_beside(const RunPlan& plan) const;

 private:
  RankInfo rank_info() const { return {device().kind(), job_.rank(), job_.size()}; }
  Placement alike_on_all_ranks(Placement placement) const;
  std::unique_ptr<EngineCore> start_on(std::shared_ptr<Mesh> mesh, const RunPlan& plan,
                                       const Loader& load) const;
  // Reuses the last mesh if its options match, so that an engine gets the mesh whose memory was
  // measured.
  const std::shared_ptr<Mesh>& connect(const Placement& placement) const;
  // `allocated` counts as free.
  FreeMemory measure_free_memory(const Placement& placement,
                                 const MemoryUsage& allocated = {}) const;

  Job& job_;
  Log& log_;
  RankResources rank_;
  RunConfig config_;
  mutable std::shared_ptr<Mesh> mesh_;
  mutable int64_t mesh_bytes_ = 0;  // the device memory that connecting `mesh_` took
};

// Fills one kind of the engine's state from `saved`. If that is `partial`, the weights that it
// lacks come from the base model. Collective.
void load_state(StateKind kind, const TensorStore& saved, bool partial, const RunPlan& plan,
                EngineCore& engine);

// Fills the engine's state, or `only` one kind of it. Tensors that the checkpoint's run left frozen
// come from the base model. Collective.
void load_checkpoint(const Checkpoint& checkpoint, const RunPlan& plan, EngineCore& engine,
                     std::optional<StateKind> only = std::nullopt);

}  // namespace zerotrain
