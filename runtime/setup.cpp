#include "runtime/setup.h"

#include "checkpoint/checkpoint.h"
#include "checkpoint/hub.h"
#include "data/readers.h"
#include "runtime/engine_config.h"
#include "runtime/flags.h"
#include "runtime/placement.h"

namespace zerotrain {
namespace {

constexpr int64_t kDefaultMaxLength = 2048;

// One rank of each host downloads; the others then find the model in the cache.
Path locate_once_per_host(const std::string& name, bool weights, Job& job, Log& log) {
  if (job.membership().local_rank == 0) locate_model(name, {.weights = weights}, log);
  job.barrier();
  return locate_model(name, {.weights = weights, .cache_only = true}, log);
}

std::string human_count(int64_t count) {
  const auto amount = static_cast<double>(count);
  if (amount >= 1e9) return formatted("{:.2f}B", amount / 1e9);
  return amount >= 1e6 ? formatted("{:.1f}M", amount / 1e6) : std::to_string(count);
}

}  // namespace

Setup::Setup(Config& config, Job& job, bool from_scratch, Log& log)
    : device(open_device(config, job)) {
  require_flag(config, "model");
  folder =
      locate_once_per_host(config.text(flag_key("model"), std::nullopt), !from_scratch, job, log);
  std::optional<Checkpoint> checkpoint;
  if (Checkpoint::is_at(folder)) {
    checkpoint.emplace(folder);
    checkpoint->verify(StateKind::kWeights, job.rank(), job.size());
    folder = checkpoint->model_folder();
  }

  architecture = read_architecture(folder / "config.json");
  const TensorParallelism parallelism =
      read_tensor_parallelism(config, architecture.model_type, job.rank(), job.size());
  grid = GridPosition::of(job.rank(), job.size(), parallelism.size);
  model = build_language_model(architecture, parallelism);
  engine_options = read_engine_options(config, *device, parallelism.size, architecture.width, log);
  if (from_scratch) return;
  weights = checkpoint ? PretrainedWeights{checkpoint->open(StateKind::kWeights),
                                           checkpoint->manifest().tensors}
                       : match_weights(list_stored_tensors(folder), tensors_of(model), architecture,
                                       folder, log);
}

Dataset Setup::read_data(Config& config, std::string_view flag, Log& log) const {
  require_flag(config, flag);
  const std::string length_key = flag_key("seq-len");
  const int64_t max_length = config.integer(
      length_key, std::min(architecture.max_positions, kDefaultMaxLength), Bounds::at_least(2));
  if (max_length > architecture.max_positions && architecture.rotary_frequencies.empty()) {
    config.reject(length_key,
                  formatted("this model has only {} positions", architecture.max_positions));
  }
  const std::vector<std::string> files = config.texts(flag_key(flag));
  const std::vector<int32_t>& stop_ids = architecture.stop_ids;
  return read_dataset({files.begin(), files.end()},
                      {folder, architecture.vocabulary, max_length,
                       stop_ids.empty() ? std::nullopt : std::optional(stop_ids[0])},
                      log);
}

std::unique_ptr<Engine> Setup::inference_engine(Job& job, Log& log) const {
  ZEROTRAIN_ASSERT(weights && !engine_options.zero.training);
  auto engine = std::make_unique<Engine>(job, *device, model, engine_options, log);
  engine->load(StateKind::kWeights, source_of(weights->store));
  return engine;
}

std::string Setup::summary() const {
  int64_t parameters = 0;
  for (const TensorSpec& tensor : tensors_of(model)) parameters += element_count(tensor.shape);
  return formatted("{} with {} parameters on {} ({}), ZeRO stage {}{}, {}", architecture.model_type,
                   human_count(parameters),
                   counted(int64_t{grid.tensor_size} * grid.data_size, "rank"),
                   device->description(), engine_options.zero.stage,
                   grid.tensor_size > 1 ? formatted(", tensor-parallel {}", grid.tensor_size) : "",
                   name_of(engine_options.zero.dtype));
}

SliceSource source_of(const TensorStore& store) {
  return std::bind_front(&TensorStore::read, &store);
}

double mean_loss(Engine& engine, const Dataset& dataset, int64_t micro_batch) {
  constexpr int64_t kMicroBatchesBetweenWaits = 16;
  const GridPosition& grid = engine.mesh().position();
  BatchPlan plan(dataset, {micro_batch, kMicroBatchesBetweenWaits, grid.data_size}, std::nullopt);
  double total = 0;
  for (DataPosition position; position.epoch == 0;) {
    total += engine.evaluate(plan.take(position, grid.data_rank).micro_batches);
  }
  return total / static_cast<double>(dataset.target_count());
}

}  // namespace zerotrain
