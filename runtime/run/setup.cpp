#include "runtime/run/setup.h"

#include "checkpoint/locate_model.h"
#include "comm/job/cores.h"
#include "comm/job/progress_log.h"
#include "core/checksum.h"
#include "data/readers/input_file.h"
#include "models/initial_weights.h"
#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"
#include "runtime/config/memory_config.h"
#include "runtime/launch/agreement.h"
#include "runtime/launch/rank_placement.h"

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

std::string read_revision(Config& config, const std::string& model, const Checkpoint* resumed) {
  if (const auto given = config.optional_text(flag_key("revision"))) return *given;
  return resumed != nullptr && resumed->manifest().base_model == model
             ? resumed->manifest().base_revision
             : "";
}

std::string human_count(int64_t count) {
  const auto amount = static_cast<double>(count);
  if (amount >= 1e9) return formatted("{:.2f}B", amount / 1e9);
  return amount >= 1e6 ? formatted("{:.1f}M", amount / 1e6) : std::to_string(count);
}

}  // namespace

StoredModel open_model(Config& config, Job& job, Purpose purpose, Log& log,
                       const Checkpoint* resumed) {
  require_flag(config, "model");
  const std::string name = config.text(flag_key("model"), std::nullopt);
  const bool weights = purpose == Purpose::kInference || purpose == Purpose::kTraining;
  ModelLookup lookup{
      .locate =
          [&](const BaseName& wanted) { return locate_once_per_host(wanted, weights, job, log); },
      .revision = read_revision(config, name, resumed),
      .part = job.rank(),
      .parts = job.size(),
      .progress = [&] { job.advance(); },
      .weights = weights,
      .keep_tied = resumed != nullptr && ties_head(*resumed)};
  if (purpose == Purpose::kTrainingFromScratch) {
    StoredModel model = open_stored_model(name, lookup, log);
    model.adapter.reset();
    return model;
  }
  const std::optional<std::string> adapter = config.optional_text(flag_key("adapter"));
  if (!adapter) return open_stored_model(name, lookup, log);
  if (!exists(Path(*adapter) / kAdapterConfig) &&
      !exists(Path(*adapter) / "model" / kAdapterConfig))
    config.reject(
        flag_key("adapter"),
        formatted("it has no {}. Name a PEFT folder or a LoRA checkpoint", kAdapterConfig));
  lookup.base = name;
  return open_stored_model(*adapter, lookup, log);
}

Inputs inputs_of(Config& config, const StoredModel& model) {
  Inputs inputs;
  for (const Path& folder : model.folders) inputs.add(folder, "its model");
  for (const char* flag : {"data", "eval-data"}) {
    for (const Path& file : expand_globs(config.texts(flag_key(flag))))
      inputs.add(file, formatted("--{}", flag));
  }
  if (const auto file = config.optional_text(flag_key("chat-template")))
    inputs.add(*file, "--chat-template");
  if (config.file()) inputs.add(*config.file(), "--config");
  return inputs;
}

Setup::Setup(Config& config, Job& job, Purpose purpose, Log& log, const Checkpoint* resumed)
    : host_cores(usable_cores()), device(open_device(config, job)) {
  static_cast<StoredModel&>(*this) = open_model(config, job, purpose, log, resumed);
  if (!base.revision.empty()) config.set(flag_key("revision"), base.revision);
  parallelism = read_tensor_parallelism(config, architecture.model_type, job.rank(), job.size());
  grid = GridPosition::of(job.rank(), job.size(), parallelism.size);
  const bool training = purpose != Purpose::kInference;
  tuning = read_tuning(config, *this, training);
  model = build_language_model(architecture, parallelism, tuning);
  engine_options = read_engine_options(config, device->kind(), grid, architecture.width, log);
  engine_options.head_size = architecture.head_size;
  engine_options.attention_scores = architecture.attention;
  engine_options.attention_drops = architecture.dropout.attention > 0;
  if (training) read_training_placement(config, engine_options, log);
  Checksum settings;
  for (const auto& [name, contents] : read_companion_files(files)) settings.add(contents);
  check_same({{"the model's weights", base_fingerprint},
              {"the model's config and tokenizer", settings.hex()}},
             job);
}

Setup::Setup(Config& config, Job& job, Model blocks, Purpose purpose, Log& log)
    : device(open_device(config, job)),
      grid(GridPosition::of(job.rank(), job.size(), 1)),
      model(std::move(blocks)) {
  for (const char* flag : {"model", "adapter", "lora-rank", "freeze", "quantize-base"}) {
    if (config.is_decided(flag_key(flag)))
      config.reject(flag_key(flag), "it is for language models, and these are your own blocks");
  }
  if (read_tensor_parallelism(config, "", job.rank(), job.size()).size > 1)
    config.reject("tensor_parallel.autotp_size", "only language models can be split. Remove it");
  engine_options = read_engine_options(config, device->kind(), grid, /*width=*/4096, log);
  if (purpose != Purpose::kInference) read_training_placement(config, engine_options, log);
  for (std::shared_ptr<const Block>& block : model) {
    if (std::shared_ptr<const Block> own = block->copy_for_engine()) block = std::move(own);
  }
  Json shapes = Json::object();
  for (const TensorSpec& tensor : tensors_of(model)) shapes[tensor.name] = tensor.shape;
  check_same(shapes, job);
}

SliceSource Setup::starting_weights(uint64_t seed) const {
  return [this, rows = tuning.lora.value_or(LoraOptions()).token_rows,
          fresh = std::make_shared<InitialWeights>(model, seed)](const Slice& slice, DType dtype,
                                                                 void* target) {
    if (!read(slice, rows, dtype, target)) fresh->read(slice, dtype, target);
  };
}

void Setup::train_token_rows(TokenRowIds rows) {
  tuning.lora.value().token_rows = std::move(rows);
  model = build_language_model(architecture, parallelism, tuning);
}

std::unique_ptr<EngineCore> Setup::inference_engine(Job& job, Log& log) const {
  ZEROTRAIN_ASSERT(weights && !engine_options.zero.training);
  job.enter("during the load");
  auto engine = std::make_unique<EngineCore>(job, *device, model, engine_options, log);
  engine->load(StateKind::kWeights, starting_weights(0));
  job.enter("during inference");
  return engine;
}

std::string Setup::summary() const {
  return summary_of(architecture, model, grid, device->kind(), engine_options.zero);
}

std::string summary_of(const Architecture& architecture, const Model& model,
                       const GridPosition& grid, const DeviceKind& device,
                       const ZeroOptions& zero) {
  int64_t parameters = 0;
  int64_t trained = 0;
  for (const TensorSpec& tensor : tensors_of(model)) {
    parameters += element_count(tensor.shape);
    if (tensor.trainable) trained += element_count(tensor.shape);
  }
  std::string text = formatted("{} with {} parameters{} on {} ({}), ZeRO stage {}",
                               architecture.model_type, human_count(parameters),
                               zero.training && trained < parameters
                                   ? formatted(", {} of them trained,", human_count(trained))
                                   : "",
                               counted(int64_t{grid.tensor_size} * grid.data_size, "rank"),
                               device.name, zero.stage);
  if (grid.tensor_size > 1) text += formatted(", tensor-parallel {}", grid.tensor_size);
  if (zero.offloads_optimizer())
    text += formatted(", optimizer on {}", offload_device_name(zero.optimizer_place.memory));
  if (zero.offloads_weights())
    text += formatted(", weights on {}", offload_device_name(zero.weights_place.memory));
  return formatted("{}, {}", text, name_of(zero.dtype));
}

double mean_loss(EngineCore& engine, const Dataset& dataset, int64_t micro_batch) {
  constexpr int64_t kMicroBatchesBetweenWaits = 16;
  const GridPosition& grid = engine.mesh().position();
  const BatchPlan plan(dataset, {micro_batch, kMicroBatchesBetweenWaits, grid.data_size},
                       std::nullopt);
  double total = 0;
  for (DataPosition position; position.epoch == 0;) {
    total += engine.evaluate(plan.take(position, grid.data_rank).micro_batches);
  }
  return total / static_cast<double>(dataset.total().targets);
}

}  // namespace zerotrain
