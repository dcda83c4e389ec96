#include "data/readers/input_file.h"
#include "data/tokenize.h"
#include "device/host_memory.h"
#include "runtime/commands/commands.h"
#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"
#include "runtime/config/memory_config.h"
#include "runtime/planner/fit.h"
#include "runtime/run/disk_room.h"
#include "runtime/run/run_files.h"
#include "runtime/run/setup.h"

namespace zerotrain {
namespace {

struct Machine {
  DeviceKind device;
  int ranks = 1;
  Capacity capacity;
};

// With --gpu-memory it is a machine somewhere else, of which only that is known.
Machine read_machine(Config& config) {
  Machine machine{
      .capacity = {read_size_flag(config, "gpu-memory"), read_size_flag(config, "host-memory")}};
  const std::string wanted = config.choice(flag_key("device"), "auto", {"auto", "cuda", "cpu"});
  const bool elsewhere = wanted != "cpu" && machine.capacity.device;
  const int gpus = wanted == "cpu" || elsewhere ? 0 : cuda_device_count();
  machine.ranks = static_cast<int>(
      config.integer(flag_key("nproc"), std::max(gpus, 1), {.least = 1, .most = 4096}));
  if (elsewhere) {
    machine.device = {.name = "GPU", .gpu = true, .has_bf16 = true};
    return machine;
  }
  if (wanted == "cuda" && gpus == 0)
    config.reject(flag_key("device"),
                  "no GPU is visible. Say how large it is, as in --gpu-memory 24GiB");
  const std::unique_ptr<Device> device =
      gpus > 0 ? make_cuda_device(0, std::make_shared<Cancellation>()) : make_cpu_device();
  machine.device = device->kind();
  if (gpus > 0) machine.capacity.device = device->free_bytes() + idle_device_bytes(machine.device);
  if (!machine.capacity.host) machine.capacity.host = available_host_memory();
  return machine;
}

// The data is not read, so its tokens are an estimate, and so is the run's length.
DiskNeeds disk_needs(Config& config, const Path& output, const StoredModel& stored,
                     const MemorySettings& settings) {
  ModelDescription model = stored.describe();
  const DType given = model.stated_dtype().value_or(DType::kFp32);
  const Model blocks = build_language_model(stored.architecture, {}, settings.tuning);
  for (const TensorSpec& tensor : tensors_of(blocks)) {
    model.tensors.push_back({tensor.name, tensor.shape, tensor.name,
                             settings.tuning.lora ? DType::kFp32 : given, !tensor.trainable});
  }
  model.keep_precision(settings.zero.dtype);
  if (const auto dtype = read_dtype(config, flag_key("export-dtype"))) model.set_dtype(*dtype);
  const auto count = [&](const char* flag) {
    return config.optional_integer(flag_key(flag), Bounds::at_least(1));
  };
  const std::optional<int64_t> every = count("save-steps");
  const int64_t steps = config.optional_integer(flag_key("max-steps"))
                            .value_or(every.value_or(0) * (count("keep-last").value_or(0) + 1));
  const bool exports = !config.boolean(flag_key("no-export"), false);
  return {.export_folder = ExportPlaces(output, settings.tuning.lora.has_value()).own,
          .export_bytes =
              exports ? (settings.tuning.lora ? adapter_alone(model) : model).stored_bytes() : 0,
          .checkpoints = OutputFolder::checkpoints_in(output),
          .checkpoint_bytes = checkpoint_bytes_of(model, settings.zero),
          .saves = saves_due(every, 0, steps),
          .keep_last = count("keep-last"),
          .cache = Preparation{config.optional_text(flag_key("data-cache"))}.cache_folder(),
          .cache_bytes = 2 * stored_bytes(expand_globs(config.texts(flag_key("data"))))};
}

Json bytes_by_category(const Balance& balance, Memory memory) {
  Json bytes;
  for (const Category category : kCategories)
    bytes[name_of(category)] = balance.of(memory, category);
  return bytes;
}

Json totals_of(const Footprint& footprint) {
  return {{"device_bytes", footprint.device_bytes},
          {"host_bytes", footprint.host_bytes},
          {"pinned_bytes", footprint.pinned_bytes},
          {"disk_bytes", footprint.disk_bytes}};
}

Json to_json(const Verdict& verdict, const Capacity& capacity) {
  const Footprint& footprint = verdict.footprint;
  const auto or_null = [](std::optional<int64_t> bytes) { return bytes ? Json(*bytes) : Json(); };
  Json result = totals_of(footprint);
  result.update({{"fits", verdict.fits},
                 {"device_limit_bytes", or_null(capacity.device)},
                 {"host_limit_bytes", or_null(capacity.host)},
                 {"rank",
                  {{"device", bytes_by_category(footprint.rank, Memory::kDevice)},
                   {"host", bytes_by_category(footprint.rank, Memory::kHost)},
                   {"disk", bytes_by_category(footprint.rank, Memory::kDisk)}}},
                 {"explanation", verdict.fits ? "" : explain(verdict)},
                 {"suggestions", Json::array()}});
  result["rank"]["device"]["overhead"] = footprint.overhead;
  for (const Suggestion& suggestion : verdict.suggestions) {
    Json entry = totals_of(suggestion.footprint);
    entry.update({{"summary", suggestion.summary},
                  {"flags", suggestion.flags()},
                  {"same_mathematics", suggestion.same_mathematics}});
    result["suggestions"].push_back(entry);
  }
  return result;
}

}  // namespace

Json plan(Config config, Log& log) {
  Job alone;
  StoredModel model = open_model(config, alone, Purpose::kPlanning, log);
  const Tuning tuning = read_tuning(config, model, /*training=*/true);
  const Architecture& architecture = model.architecture;
  const Machine machine = read_machine(config);
  const TensorParallelism parallelism =
      read_tensor_parallelism(config, architecture.model_type, 0, machine.ranks);
  const GridPosition grid = GridPosition::of(0, machine.ranks, parallelism.size);
  const int64_t length = read_max_length(config, architecture);
  EngineOptions options =
      read_engine_options(config, machine.device, grid, architecture.width, log);
  read_training_placement(config, options, log);
  read_training_options(config, /*total_steps=*/1'000'000, options, log);
  const MemorySettings settings{options.zero, options.recompute,
                                read_batch_shape(config, grid, log), tuning};

  FootprintEstimator estimator({architecture, parallelism, machine.device, machine.ranks,
                                [length](int64_t samples) { return samples * length; },
                                !config.boolean(flag_key("from-scratch"), false)});
  const Verdict verdict = judge(estimator, settings, machine.capacity);
  Json result = to_json(verdict, machine.capacity);
  options.zero.accumulates = settings.batch.accumulation > 1;
  options.zero.accumulation_dtype = verdict.accumulation_dtype;
  record_gradient_sums(config, options.zero, log);
  result["grad_accum_dtype"] = name_of(options.zero.sum_dtype());
  if (const std::optional<std::string> output = config.optional_text(flag_key("output"))) {
    const DiskNeeds needs = disk_needs(config, *output, model, settings);
    result["output"] = {{"export_bytes", needs.export_bytes},
                        {"checkpoint_bytes", needs.checkpoint_bytes},
                        {"cache_bytes", needs.cache_bytes},
                        {"total_bytes", needs.total_bytes()}};
    if (const std::optional<std::string> shortage = needs.shortage()) {
      result["explanation"] =
          verdict.fits ? *shortage : formatted("{}\nAlso, {}", explain(verdict), *shortage);
      result["fits"] = false;
    }
  }
  result["gpu"] = machine.device.gpu;
  result["context_bytes"] = machine.device.gpu ? kContextBytes : 0;
  result["run"] = formatted(
      "{}; micro-batches of {} x {} tokens",
      summary_of(architecture, build_language_model(architecture, parallelism, settings.tuning),
                 grid, machine.device, options.zero),
      settings.batch.micro_batch, length);
  return result;
}

}  // namespace zerotrain
