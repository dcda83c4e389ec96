#include "data/encoding/tokenize.h"
#include "device/host_memory.h"
#include "kernels/head_loss.h"
#include "runtime/commands/commands.h"
#include "runtime/output/disk_space.h"
#include "runtime/output/output_folder.h"
#include "runtime/output/trained_model.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/engine_builder.h"

namespace zerotrain {
namespace {

struct Machine {
  DeviceKind device;
  FreeMemory free_memory;
};

// With --gpu-memory the plan is for another machine, of which only the memory is known.
Machine machine_of(const RunConfig& config) {
  Capacity capacity{config.gpu_memory.if_given(), config.host_memory.if_given()};
  const bool on_cpu = *config.device == DeviceChoice::kCpu;
  const bool elsewhere = !on_cpu && capacity.device;
  const int gpus = on_cpu || elsewhere ? 0 : cuda_device_count();
  const auto ranks = static_cast<int>(config.nproc.value_or(std::max(gpus, 1)));
  if (elsewhere)
    return {{.name = "GPU", .gpu = true, .has_bf16 = true, .has_fp8 = true}, {capacity, ranks}};
  if (*config.device == DeviceChoice::kCuda && gpus == 0)
    config.device.reject(
        "no GPU is visible. Give the size of the GPU to plan for, as in --gpu-memory 24GiB");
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
      .export_folder = OutputFolder::export_in(*config.output, lora),
      .export_bytes = *config.no_export ? 0 : (lora ? adapter_alone(model) : model).stored_bytes(),
      .checkpoints = OutputFolder::checkpoints_in(*config.output),
      .checkpoint_bytes = checkpoint_bytes_of(model, placement.memory.zero),
      .saves = saves_due(config.save_steps.if_given(), 0, steps),
      .keep_last = config.keep_last.if_given(),
      .cache = Preparation{config.data_cache.if_given()}.cache_folder(),
      .cache_bytes = 2 * stored_bytes(find_data_files(*config.data, Use::kTraining))};
}

Json bytes_by_category(const MemoryUsage& usage, Memory memory) {
  Json bytes;
  // The output's field for each Category.
  constexpr std::array kKeys = {"weights", "gradients", "optimizer",
                                "slots",   "staging",   "activations"};
  for (const Category category : kCategories)
    bytes[kKeys.at(static_cast<size_t>(category))] = usage.of(memory, category);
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

void explain_gather_buffers(const Placement& placement, const Footprint& footprint, Log& log) {
  const std::optional<ExpertTensors> experts = placement.stored.architecture.expert_tensors();
  const int64_t bytes = footprint.rank.of(Memory::kDevice, Category::kGatherBuffers);
  if (!experts || bytes == 0) return;
  log.note(formatted(
      "an all-gather buffer holds a whole layer, with all its {} experts, so those buffers take {} "
      "on each rank, however many ranks there are. Only tensor parallelism makes them smaller",
      experts->count, human_bytes(bytes)));
}

int ranks_of(const RunConfig& config, const FreeMemory& free_memory) {
  const int64_t ranks = *config.nnodes * free_memory.local_ranks;
  if (ranks > kMostRanks) config.nnodes.reject(formatted("a job has at most {} ranks", kMostRanks));
  return static_cast<int>(ranks);
}

Json step_of(const RunPlan& plan, const Workload& workload, int64_t length) {
  const MemorySettings& memory = plan.placement.memory;
  const int64_t samples = memory.batch.micro_batch * memory.batch.accumulation;
  const int64_t passes = plan.passes.fills()
                             ? ceil_div(samples, std::max<int64_t>(plan.passes.tokens / length, 1))
                             : memory.batch.accumulation;
  const Traffic traffic =
      traffic_of(plan.placement.model, workload, memory, {passes, samples * length});
  return {{"passes", passes},
          {"within_hosts_bytes", traffic.within_hosts},
          {"between_hosts_bytes", traffic.between_hosts},
          {"pcie_bytes", traffic.to_and_from_host}};
}

}  // namespace

Json plan(const RunConfig& config, Log& log) {
  Job alone;
  StoredModel model =
      with_new_tokens(open_model(config, StoredParts::kNoWeights, alone, log), config, log);
  const auto [device, free_memory] = machine_of(config);
  const int64_t seq_len = seq_len_of(config, model.architecture);
  const int ranks = ranks_of(config, free_memory);
  const Placement placement =
      place(config, std::move(model), {device, 0, ranks}, Purpose::kTraining, log);
  const int64_t length = seq_len * placement.objective.traits().sequences_per_record();
  const Work work{.most_tokens_in = [length](int64_t samples) { return samples * length; },
                  .total_steps = 1'000'000};
  const Verdict verdict = judge(placement, work, free_memory);

  Json result = to_json(verdict, free_memory.capacity);
  explain_gather_buffers(placement, verdict.footprint, log);
  const RunPlan planned = plan_as_judged(placement, work, verdict, log);
  result["grad_accum_dtype"] = name_of(planned.engine.zero.sum_dtype());
  result["pass_tokens"] = planned.passes.tokens;
  result["tile_tokens"] = planned.passes.tile_tokens;
  result["head_rows"] =
      head_chunk_rows(placement.stored.architecture.vocabulary, verdict.head_rows);
  result["step"] = step_of(planned, workload_of(placement, work, free_memory), length);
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
  result["nccl_bytes"] = verdict.footprint.nccl_bytes;
  result["run"] = formatted("{}; micro-batches of {} x {} tokens; {}", placement.summary(),
                            placement.memory.batch.micro_batch, length, planned.describe_passes());
  return result;
}

}  // namespace zerotrain
