#include "api/generation.h"
#include "api/world_access.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "runtime/monitor/step_metrics.h"
#include "runtime/output/trained_model.h"
#include "runtime/setup/engine_builder.h"
#include "runtime/training/resume.h"

namespace zerotrain {
namespace {

Observer& silent_observer() {
  static Observer silent;
  return silent;
}

// The caller supplies the batches, so the plan knows nothing about their token counts.
RunPlan plan_engine(const EngineBuilder& builder, Model blocks, Mode mode) {
  const Purpose purpose = mode == Mode::kFrozen ? Purpose::kInference : Purpose::kTraining;
  const Placement placement =
      blocks.empty() ? builder.place(purpose) : builder.place(purpose, std::move(blocks));
  return builder.plan(placement, {.total_steps = placement.config.max_steps.if_given()});
}

}  // namespace

struct Engine::State {
  State(Job& ranks, Model blocks, const Settings& settings, Mode mode, Observer& listener)
      : job(ranks),
        observer(listener),
        builder(agreed_config(settings, job, observer), job, observer),
        plan(plan_engine(builder, std::move(blocks), mode)),
        description(describe_trained_model(placement)),
        tensors(tensors_of(placement.model)),
        accumulation(placement.trains() ? placement.memory.batch.accumulation : 1),
        core(builder.start(plan)) {}

  void require_training(const char* call) const {
    if (!placement.trains())
      throw InputError("{} needs an engine in Mode::kTraining; a frozen one has infer and evaluate",
                       call);
  }

  void require_between_steps(const char* call) const {
    if (awaits_backward || micro_batches > 0)
      throw InputError("{} cannot come between a forward and the end of its step", call);
  }

  void begin_step() {
    job.enter(formatted("in step {}", core->progress().step + 1));
    step_start = seconds_now();
  }

  StepResult shown(StepResult result) const {
    show_step(result, metrics_of(result, seconds_now() - step_start),
              plan.engine.loss_scale.dynamic, observer);
    return result;
  }

  int64_t sum_over_replicas(int64_t count) const {
    int64_t sum = 0;
    for (const std::string& of_rank :
         job.exchange(std::to_string(placement.position.leads() ? count : 0)))
      sum += std::stoll(of_rank);
    return sum;
  }

  // Merges the micro-batches into passes, and adds empty ones so that every rank has equally many.
  // Expert-parallel ranks need equally many tiles too.
  std::vector<Pass> passes_of(std::span<const Batch> batches) const {
    if (!plan.passes.fills()) return one_pass_each(batches);
    std::vector<Pass> passes = merged(batches, plan.passes);
    const auto most_of_any_rank = [&](size_t own) {
      for (const std::string& count : job.exchange(std::to_string(own)))
        own = std::max(own, std::stoul(count));
      return own;
    };
    passes.resize(most_of_any_rank(passes.size()), Pass{training_batch({})});
    if (!plan.grouping().equal_tiles) return passes;
    for (Pass& pass : passes) pass.resize(most_of_any_rank(pass.size()), training_batch({}));
    return passes;
  }

  // Takes over the checkpoint's pass sizes where possible, since other sizes would round
  // differently.
  void adopt_passes(const Grouping& saved) {
    if (chooses_passes && saved.shape == placement.memory.batch &&
        saved.bounds.tokens <= planned_passes.tokens &&
        saved.bounds.tile_tokens <= planned_passes.tile_tokens &&
        (!saved.bounds.tiles() || placement.memory.recompute >= Recompute::kBlock)) {
      plan.passes = saved.bounds;
    } else if (saved.bounds != plan.passes && placement.trains()) {
      observer.note("the checkpoint's run had other pass sizes; this one has " +
                    plan.describe_passes());
    }
  }

  const TensorSpec& find(const std::string& name) const {
    if (const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
        found != tensors.end())
      return *found;
    std::vector<std::string> names(tensors.size());
    std::ranges::transform(tensors, names.begin(), &TensorSpec::name);
    const std::optional<std::string> nearest = nearest_word(name, names);
    throw InputError("the model has no tensor {}; {}", name,
                     nearest ? formatted("did you mean {}?", *nearest) : "shapes() lists them");
  }

  int64_t loss_denominator() const { return accumulation * placement.position.samples.size; }

  Job& job;
  Observer& observer;
  EngineBuilder builder;
  RunPlan plan;
  const Placement& placement = plan.placement;
  bool chooses_passes = !placement.memory.wanted.tokens;
  PassBounds planned_passes = plan.passes;
  ModelDescription description;
  std::vector<TensorSpec> tensors;
  int64_t accumulation;
  std::unique_ptr<EngineCore> core;
  bool awaits_backward = false;
  int64_t micro_batches = 0;  // how many of this step's have finished their backward
  double step_start = 0;
};

Engine::Engine(World& world, const Settings& settings, Mode mode)
    : Engine(world, {}, settings, mode, silent_observer()) {}

Engine::Engine(World& world, Model blocks, const Settings& settings, Mode mode)
    : Engine(world, std::move(blocks), settings, mode, silent_observer()) {}

Engine::Engine(World& world, Model blocks, const Settings& settings, Mode mode, Observer& observer)
    : state_(std::make_unique<State>(WorldAccess::job_of(world), std::move(blocks), settings, mode,
                                     observer)) {}

Engine::Engine(Engine&& other) noexcept = default;
Engine::~Engine() = default;

at::Device Engine::device() const { return state_->builder.device().aten(); }
int Engine::replica() const { return state_->placement.position.samples.rank; }
int Engine::replicas() const { return state_->placement.position.samples.size; }
int64_t Engine::steps_done() const { return state_->core->progress().step; }

Tensors Engine::forward(const Batch& batch) {
  State& state = *state_;
  state.require_training("forward");
  if (state.awaits_backward)
    throw InputError(
        "forward was called twice with no backward between. Put both inputs in one batch, or use "
        "infer for one");
  if (state.micro_batches == state.accumulation)
    throw InputError(
        "this step has had all its micro-batches (gradient_accumulation_steps is {}); call step "
        "first",
        state.accumulation);
  if (state.micro_batches == 0) state.begin_step();
  state.awaits_backward = true;
  return state.core->forward(batch);
}

void Engine::backward(const at::Tensor& loss) {
  State& state = *state_;
  if (!state.awaits_backward) throw InputError("backward needs a forward before it");
  if (!loss.defined() || loss.numel() != 1)
    throw InputError("backward takes a loss of one element");
  state.awaits_backward = false;
  state.core->backward(loss.reshape({}), state.loss_denominator(), state.micro_batches++,
                       state.accumulation);
}

std::optional<StepResult> Engine::step() {
  State& state = *state_;
  if (state.awaits_backward || state.micro_batches == 0)
    throw InputError("step needs a backward before it");
  if (state.micro_batches < state.accumulation) return std::nullopt;
  state.micro_batches = 0;
  return state.shown(
      state.core->update(state.loss_denominator(), state.observer.stop_requests() > 0));
}

StepResult Engine::train(std::span<const Batch> micro_batches, int64_t targets) {
  State& state = *state_;
  state.require_training("train");
  state.require_between_steps("train");
  if (micro_batches.empty() || targets < 0)
    throw InputError(
        "train needs at least one micro-batch, which may be empty, and a count of targets that is "
        "not negative");
  state.begin_step();
  const std::vector<Pass> passes = state.passes_of(micro_batches);
  return state.shown(state.core->step(passes, state.sum_over_replicas(targets),
                                      state.observer.stop_requests() > 0));
}

double Engine::evaluate(std::span<const Batch> micro_batches, int64_t targets) {
  state_->require_between_steps("evaluate");
  const int64_t all = state_->sum_over_replicas(targets);
  return state_->core->evaluate(state_->passes_of(micro_batches)) / static_cast<double>(all);
}

Tensors Engine::infer(const Batch& batch) { return state_->core->infer(batch); }

std::vector<Completion> Engine::generate(std::span<const std::vector<int32_t>> prompts,
                                         const GenerationOptions& options) {
  state_->require_between_steps("generate");
  return generate_with(*state_->core, state_->builder, state_->placement, prompts, options);
}

std::map<std::string, Shape> Engine::shapes() const {
  std::map<std::string, Shape> all;
  for (const TensorSpec& tensor : state_->tensors) all[tensor.name] = tensor.shape;
  return all;
}

at::Tensor Engine::parameter(const std::string& name) {
  return state_->core->unsharded_weights(state_->find(name));
}

at::Tensor Engine::gradient(const std::string& name) {
  if (state_->micro_batches < state_->accumulation)
    throw InputError("a gradient can be read only between a step's last backward and its step");
  return state_->core->unsharded_gradient(state_->find(name));
}

Path Engine::save(const Path& folder) {
  State& state = *state_;
  state.require_training("save");
  state.require_between_steps("save");
  Path checkpoint = checkpoint_path(folder, steps_done());
  if (state.job.exchange(exists(checkpoint) ? "taken" : "").front() == "taken")
    throw InputError("{} exists already; choose another folder", checkpoint.string());
  state.job.enter(formatted("during the save of step {}", steps_done()));
  // The caller waits for the save, so a snapshot in memory would gain nothing.
  CheckpointWriter writer(state.job, state.core->memory_tracker(),
                          {.folder = folder, .snapshot_limit = 0}, state.observer);
  save_checkpoint(writer, state.description, state.plan, *state.core,
                  {.seed = static_cast<int64_t>(state.plan.engine.seed)});
  return checkpoint;
}

void Engine::load(const Path& checkpoint) {
  State& state = *state_;
  state.require_between_steps("load");
  state.job.enter("during the load");
  const Checkpoint saved = verified_checkpoint(checkpoint, state.job);
  check_same_model(saved, state.description, state.placement.stored);
  if (saved.manifest().base_fingerprint != state.placement.stored.base_fingerprint) {
    state.observer.warning(
        formatted("{} was trained from another model of the same shape; its own weights are used",
                  checkpoint.string()));
  }
  if (state.placement.trains()) check_same_optimizer(saved, state.plan.engine.optimizer);
  // Frozen weights that were never stored are initialised again from the checkpoint's seed.
  if (!state.placement.stored.weights) state.plan.engine.seed = saved.manifest().data.seed;
  if (const auto& grouping = saved.manifest().data.grouping) state.adopt_passes(*grouping);
  load_checkpoint(saved, state.plan, *state.core);
}

void Engine::export_model(const Path& folder) {
  State& state = *state_;
  state.require_training("export_model");
  state.require_between_steps("export_model");
  const ModelFolder target(folder);
  if (!target.is_empty() && !target.holds_own_model()) {
    throw InputError(
        "{} holds files that are not part of a model that zerotrain wrote; choose another folder",
        folder.string());
  }
  const ModelDescription exported = exported_part(state.description, state.placement);
  target.check_replacement(exported, state.placement.inputs());
  state.job.barrier();
  export_trained_model(exported, state.plan, *state.core, state.job, folder, state.observer);
}

}  // namespace zerotrain
