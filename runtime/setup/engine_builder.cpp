#include "runtime/setup/engine_builder.h"

#include "checkpoint/pretrained/locate_model.h"
#include "checkpoint/pretrained/vocabulary.h"
#include "comm/job/progress_log.h"
#include "core/checksum.h"
#include "device/host_memory.h"
#include "runtime/launch/agreement.h"
#include "runtime/planner/headroom.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {
namespace {

// One rank of each host downloads; the others then find the model in the cache.
Path locate_once_per_host(const BaseName& base, bool weights, Job& job, Log& log) {
  HubOptions options{.weights = weights, .revision = base.revision};
  ProgressLog advancing(log, job);
  if (job.local_rank() == 0) locate_model(base.name, options, advancing);
  job.barrier();
  options.cache_only = true;
  return locate_model(base.name, options, log);
}

bool ties_head(const Checkpoint& checkpoint) {
  const Path config = checkpoint.model_folder() / kModelConfig;
  return exists(config) && read_architecture(config).tied_head;
}

std::string revision_for(const RunConfig& config, const Checkpoint* resumed) {
  const bool is_recorded = resumed != nullptr && resumed->manifest().base_model == *config.model;
  return config.revision.value_or(is_recorded ? resumed->manifest().base_revision : "");
}

EngineBuilder::Loader loader_of_starting_weights(const RunPlan& plan) {
  return [&plan](EngineCore& engine) {
    engine.load(StateKind::kWeights, plan.placement.starting_weights(plan.engine.seed));
  };
}

// NCCL may put buffers in /dev/shm for GPUs that cannot reach each other directly. How much it
// takes depends on its version, so this only warns.
void check_shared_memory(const DeviceKind& device, int local_ranks, Log& log) {
  const int64_t available = free_shared_memory().value_or(INT64_MAX);
  if (!device.gpu || local_ranks == 1 || available >= local_ranks * kNcclSharedBytesARank) return;
  log.warning(
      formatted("/dev/shm has only {} free, which may be too little for NCCL on {}. If it fails, "
                "start the container with --shm-size 1g or more",
                human_bytes(available), counted(local_ranks, "rank")));
}

}  // namespace

StoredModel open_model(const RunConfig& config, StoredParts parts, Job& job, Log& log,
                       const Checkpoint* resumed) {
  config.model.require();
  const bool weights = parts == StoredParts::kAll;
  ModelLookup lookup{
      .locate =
          [&](const BaseName& wanted) { return locate_once_per_host(wanted, weights, job, log); },
      .revision = revision_for(config, resumed),
      .part = job.rank(),
      .parts = job.size(),
      .progress = [&] { job.advance(); },
      .weights = weights,
      .keep_tied = resumed != nullptr && ties_head(*resumed)};
  if (!config.adapter.given()) return open_stored_model(*config.model, lookup, log);
  const Path adapter = *config.adapter;
  if (!exists(adapter / kAdapterConfig) && !exists(adapter / "model" / kAdapterConfig))
    config.adapter.reject(
        formatted("it has no {}. Name a PEFT folder or a LoRA checkpoint", kAdapterConfig));
  lookup.base = *config.model;
  return open_stored_model(adapter, lookup, log);
}

StoredModel with_new_tokens(StoredModel model, const RunConfig& config, Log& log,
                            const Checkpoint* resumed) {
  const int64_t before = model.architecture.vocabulary;
  if (config.add_tokens.given()) add_tokens(model, *config.add_tokens, log);
  if (config.eos_token.given()) {
    model.files.eos_token = *config.eos_token;
    if (!Tokenizer::from_files(model.files).eos_id())
      config.eos_token.reject(
          "the tokenizer has no such token. Name one that it has, or give it to --add-tokens too");
  }
  const bool may_grow =
      model.new_ids.empty() &&
      (resumed == nullptr ||
       (exists(resumed->model_folder() / kModelConfig) &&
        read_architecture(resumed->model_folder() / kModelConfig).vocabulary > before));
  if (const auto size =
          may_grow ? vocabulary_of_extended_tokenizer(model.files, before) : std::nullopt)
    grow_vocabulary(model, model.new_ids = {before, *size});
  if (!model.new_ids.empty()) {
    log.note(formatted("the model gets {}, from id {}; new rows start at the mean of the old",
                       counted(model.new_ids.size(), "new token"), model.new_ids.begin));
  }
  return model;
}

StoredModel open_frozen_model(RunConfig config, StoredParts parts, Job& job, Log& log) {
  const std::optional<std::string> name =
      (config.teacher.given() ? config.teacher : config.reference).if_given();
  if (name) {
    config.model.set(*name);
    config.adapter.reset();
    config.revision.reset();
  }
  // A run from scratch gets its starting weights from the seed again.
  const bool is_random = *config.from_scratch && !name;
  StoredModel stored = open_model(config, is_random ? StoredParts::kNoWeights : parts, job, log);
  if (is_random) stored.adapter.reset();
  Log silent;
  return config.teacher.given() ? stored : with_new_tokens(std::move(stored), config, silent);
}

Placement place_beside(const Placement& trained, StoredModel frozen) {
  RunConfig config = trained.config;
  Grid grid = trained.position.grid();
  if (!frozen.architecture.expert_tensors()) grid.experts = 1;
  for (const AnySetting& change : changes_of_grid(config.grid(), grid))
    config.impose(change, "the trained model's layout");
  config.dtype.set(trained.memory.zero.dtype);
  if (config.teacher.given()) {
    config.quantize_base.reset();
    if (config.quantize_teacher.given()) config.quantize_base.set(*config.quantize_teacher);
  }
  Log silent;
  return place(std::move(config), std::move(frozen),
               {trained.device, trained.position.rank(), trained.position.ranks()},
               Purpose::kInference, silent);
}

EngineBuilder::EngineBuilder(const RunConfig& config, Job& job, Log& log)
    : job_(job), log_(log), rank_(take_rank_resources(config, job)), config_(config) {
  config_.device.set(device().kind().gpu ? DeviceChoice::kCuda : DeviceChoice::kCpu);
  config_.threads.set(rank_.threads);
}

Placement EngineBuilder::place(Purpose purpose, const Checkpoint* resumed) const {
  const bool from_scratch = purpose == Purpose::kTraining && *config_.from_scratch;
  if (from_scratch) config_.adapter.refuse("it needs pretrained weights. Leave out --from-scratch");
  StoredModel stored = open_model(
      config_, from_scratch ? StoredParts::kNoWeights : StoredParts::kAll, job_, log_, resumed);
  if (from_scratch) stored.adapter.reset();
  if (resumed != nullptr) stored.computed_in = resumed->manifest().engine.dtype;
  if (purpose == Purpose::kTraining)
    stored = with_new_tokens(std::move(stored), config_, log_, resumed);
  return alike_on_all_ranks(
      zerotrain::place(config_, std::move(stored), rank_info(), purpose, log_));
}

Placement EngineBuilder::place_frozen(const Placement& trained) const {
  return alike_on_all_ranks(
      place_beside(trained, open_frozen_model(config_, StoredParts::kAll, job_, log_)));
}

Placement EngineBuilder::alike_on_all_ranks(Placement placement) const {
  Checksum settings;
  for (const auto& [name, contents] : read_companion_files(placement.stored.files))
    settings.add(contents);
  check_same({{"the model's weights", placement.stored.base_fingerprint},
              {"the model's config and tokenizer", settings.hex()}},
             job_);
  return placement;
}

Placement EngineBuilder::place(Purpose purpose, Model own_blocks) const {
  Placement placement =
      zerotrain::place(config_, std::move(own_blocks), rank_info(), purpose, log_);
  Json shapes = Json::object();
  for (const TensorSpec& tensor : tensors_of(placement.model)) shapes[tensor.name] = tensor.shape;
  check_same(shapes, job_);
  return placement;
}

const std::shared_ptr<Mesh>& EngineBuilder::connect(const Placement& placement) const {
  MeshOptions options = placement.memory.mesh_options();
  options.backend = *config_.backend;
  for (const TensorSpec& tensor : tensors_of(placement.model))
    options.largest_message_bytes += element_count(tensor.shape) * size_of(DType::kFp32);
  if (!mesh_ || mesh_->options() != options) {
    mesh_.reset();
    const int64_t before = device().free_bytes();
    mesh_ = std::make_shared<Mesh>(job_, device(), options);
    mesh_bytes_ = std::max<int64_t>(before - device().free_bytes(), 0);
  }
  return mesh_;
}

// All ranks must reach the same verdict, so all use the least free memory of any rank and the most
// ranks on any host. Memory that the ranks hold already is part of a footprint, so it counts as
// free. That includes NCCL's buffers, which are measured here.
FreeMemory EngineBuilder::measure_free_memory(const Placement& placement,
                                              const MemoryUsage& allocated) const {
  const DeviceKind kind = device().kind();
  const int64_t nccl_estimate =
      kind.gpu ? nccl_device_bytes(connect(placement)->options(), job_.size()) : 0;
  const int64_t nccl =
      nccl_estimate == 0 || config_.gpu_memory.given() ? nccl_estimate : mesh_bytes_;
  const int64_t on_device = allocated.of(Memory::kDevice);
  const int64_t held =
      job_.local_size() * (std::min(peak_resident_memory(), idle_host_bytes(kind)) +
                           allocated.of(Memory::kHost) + (kind.gpu ? 0 : on_device));
  const Json own = {
      config_.gpu_memory.value_or(kind.gpu ? device().free_bytes() + idle_device_bytes(kind) +
                                                 nccl + on_device
                                           : INT64_MAX),
      config_.host_memory.value_or(available_host_memory() + held), job_.local_size(),
      nccl - nccl_estimate, kind.name};
  FreeMemory free_memory{.capacity = {INT64_MAX, INT64_MAX}, .nccl_correction = INT64_MIN};
  for (const std::string& text : job_.exchange(own.dump())) {
    const Json theirs = Json::parse(text);
    free_memory = {
        {std::min<int64_t>(*free_memory.capacity.device, theirs[0]),
         std::min<int64_t>(*free_memory.capacity.host, theirs[1])},
        std::max<int>(free_memory.local_ranks, theirs[2]),
        std::max<int64_t>(free_memory.nccl_correction, theirs[3]),
        free_memory.device_name.empty() ? theirs[4].get<std::string>() : free_memory.device_name};
  }
  return free_memory;
}

RunPlan EngineBuilder::plan(Placement placement, const Work& work) const {
  check_shared_memory(device().kind(), job_.local_size(), log_);
  const FreeMemory free_memory = measure_free_memory(placement);
  return plan_within(free_memory, std::move(placement), work, log_);
}

GenerationBounds EngineBuilder::plan_generation(const Placement& placement,
                                                const GenerationWork& work,
                                                EngineCore& engine) const {
  device().release_cached_memory();
  const FreeMemory free_memory = measure_free_memory(placement, engine.memory_tracker().usage());
  FootprintEstimator estimator(workload_of(placement, Work::on(work), free_memory));
  const Footprint least = estimator.estimate(placement.memory);
  if (!free_memory.capacity.holds(least) && !*config_.no_fit_check) {
    throw CapacityError(
        "there is not enough memory to generate up to {} with their prompt: a rank would hold {}",
        counted(work.longest, "token"), least.rank.summary(Memory::kDevice));
  }
  return spend_headroom(estimator, placement.memory, 0, free_memory.capacity).generation.value();
}

std::unique_ptr<EngineCore> EngineBuilder::start(const RunPlan& plan,
                                                 const Checkpoint* resumed) const {
  if (resumed == nullptr) return start_with(plan, loader_of_starting_weights(plan));
  return start_with(plan, [&](EngineCore& engine) { load_checkpoint(*resumed, plan, engine); });
}

std::unique_ptr<EngineCore> EngineBuilder::start_with(const RunPlan& plan,
                                                      const Loader& load) const {
  job_.enter("during the load");
  return start_on(connect(plan.placement), plan, load);
}

std::unique_ptr<EngineCore> EngineBuilder::start_beside(const RunPlan& plan) const {
  return start_on(mesh_, plan, loader_of_starting_weights(plan));
}

std::unique_ptr<EngineCore> EngineBuilder::start_on(std::shared_ptr<Mesh> mesh, const RunPlan& plan,
                                                    const Loader& load) const {
  Model model = plan.placement.model;
  EngineOptions options = plan.engine;
  if (plan.generation && !plan.placement.trains()) {
    model = blocks_in(model, plan.placement.blocks_in_generation());
    options.zero = unsharded(options.zero);
  }
  auto engine = std::make_unique<EngineCore>(job_, device(), std::move(mesh), std::move(model),
                                             std::move(options), log_);
  load(*engine);
  return engine;
}

void load_state(StateKind kind, const TensorStore& saved, bool partial, const RunPlan& plan,
                EngineCore& engine) {
  const SliceSource base = plan.placement.starting_weights(plan.engine.seed);
  engine.load(kind, [&](const Slice& slice, DType dtype, void* target) {
    if (partial && kind == StateKind::kWeights && saved.find(slice.tensor) == nullptr)
      return base(slice, dtype, target);
    saved.read(slice, dtype, target);
  });
}

void load_checkpoint(const Checkpoint& checkpoint, const RunPlan& plan, EngineCore& engine,
                     std::optional<StateKind> only) {
  for (const StateKind kind : kStateKinds) {
    if (only && kind != only) continue;
    load_state(kind, checkpoint.open(kind), checkpoint.manifest().needs_base(), plan, engine);
  }
  engine.restore(checkpoint.manifest().engine);
}

}  // namespace zerotrain
