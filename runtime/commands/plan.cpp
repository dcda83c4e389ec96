#include "data/readers/input_file.h"
#include "data/tokenize.h"
#include "device/host_memory.h"
#include "runtime/commands/commands.h"
#include "runtime/run/assembly.h"
#include "runtime/run/data_source.h"
#include "runtime/run/disk_room.h"
#include "runtime/run/run_files.h"

namespace zerotrain {
namespace {

struct Machine {
  DeviceKind device;
  Room room;
};

// With --gpu-memory it is a machine somewhere else, of which only that is known.
Machine machine_of(const RunConfig& config) {
  Capacity capacity{config.gpu_memory.if_given(), config.host_memory.if_given()};
  const bool on_cpu = *config.device == DeviceChoice::kCpu;
  const bool elsewhere = !on_cpu && capacity.device;
  const int gpus = on_cpu || elsewhere ? 0 : cuda_device_count();
  const auto ranks = static_cast<int>(config.nproc.value_or(std::max(gpus, 1)));
  if (elsewhere) return {{.name = "GPU", .gpu = true, .has_bf16 = true}, {capacity, ranks}};
  if (*config.device == DeviceChoice::kCuda && gpus == 0)
    config.device.reject("no GPU is visible. Say how large it is, as in --gpu-memory 24GiB");
  const std::unique_ptr<Device> device =
      gpus > 0 ? make_cuda_device(0, std::make_shared<Cancellation>()) : make_cpu_device();
  if (gpus > 0) capacity.device = device->free_bytes() + idle_device_bytes(device->kind());
  if (!capacity.host) capacity.host = available_host_memory();
  return {device->kind(), {capacity, ranks}};
}

// The data is not read, so its tokens are an estimate, and so is the run's length.
DiskNeeds estimate_disk_needs(const Placement& placement) {
  const RunConfig& config = placement.config;
  const bool lora = placement.lora().has_value();
  ModelDescription model = placement.stored.describe();
  const DType given = model.stated_dtype().value_or(DType::kFp32);
  for (const TensorSpec& tensor : tensors_of(placement.model)) {
    model.tensors.push_back(
        {tensor.name, tensor.shape, tensor.name, lora ? DType::kFp32 : given, !tensor.trainable});
  }
  model.keep_precision(placement.memory.zero.dtype);
  if (config.export_dtype.given()) model.set_dtype(*config.export_dtype);
  const int64_t steps =
      config.max_steps.value_or(config.save_steps.value_or(0) * (config.keep_last.value_or(0) + 1));
  return {
      .export_folder = ExportPlaces(*config.output, lora).own,
      .export_bytes = *config.no_export ? 0 : (lora ? adapter_alone(model) : model).stored_bytes(),
      .checkpoints = OutputFolder::checkpoints_in(*config.output),
      .checkpoint_bytes = checkpoint_bytes_of(model, placement.memory.zero),
      .saves = saves_due(config.save_steps.if_given(), 0, steps),
      .keep_last = config.keep_last.if_given(),
      .cache = Preparation{config.data_cache.if_given()}.cache_folder(),
      .cache_bytes = 2 * stored_bytes(expand_globs(*config.data))};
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

Json plan(const RunConfig& config, Log& log) {
  Job alone;
  StoredModel model = open_model(config, StoredParts::kNoWeights, alone, log);
  const auto [device, room] = machine_of(config);
  const int64_t length = window_of(config, model.architecture);
  const Placement placement =
      place(config, std::move(model), {device, 0, room.local_ranks}, Purpose::kTraining, log);
  const Work work{.most_tokens_in = [length](int64_t samples) { return samples * length; },
                  .total_steps = 1'000'000};
  const Verdict verdict = judge(placement, work, room);

  Json result = to_json(verdict, room.capacity);
  const RunPlan planned = plan_as_judged(placement, work, verdict, log);
  result["grad_accum_dtype"] = name_of(planned.engine.zero.sum_dtype());
  result["pass_tokens"] = planned.passes.tokens;
  result["tile_tokens"] = planned.passes.tile_tokens;
  if (config.output.given()) {
    const DiskNeeds needs = estimate_disk_needs(placement);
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
  result["gpu"] = device.gpu;
  result["context_bytes"] = device.gpu ? kContextBytes : 0;
  result["run"] = formatted("{}; micro-batches of {} x {} tokens; {}", placement.summary(),
 placement.memory.batch.micro_batch, length, planned.describe_passes());
  return result;
}

}  // namespace zerotrain
