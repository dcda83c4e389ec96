#include "data/encoding/tokenize.h"
#include "kernels/head_loss.h"
#include "runtime/answering/generating_model.h"
#include "runtime/commands/commands.h"
#include "runtime/commands/planned_machine.h"
#include "runtime/launch/hostfile.h"
#include "runtime/output/disk_space.h"
#include "runtime/output/output_folder.h"
#include "runtime/output/trained_model.h"
#include "runtime/planner/step.h"
#include "runtime/planner/step_time.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/frozen_model.h"

namespace zerotrain {
namespace {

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
  // Without the data, an epoch's length is unknown.
  const int64_t every = config.save_steps.value_or(0);
  const int64_t steps = config.max_steps.value_or(every * (config.keep_last.value_or(0) + 1));
  return {
      .export_folder = OutputFolder::export_in(*config.output, lora),
      .export_bytes = *config.no_export ? 0 : (lora ? adapter_alone(model) : model).stored_bytes(),
      .checkpoints = OutputFolder::checkpoints_in(*config.output),
      .checkpoint_bytes = checkpoint_bytes_of(model, placement.memory.zero),
      .saves = every > 0                   ? saves_due(every, 0, steps)
               : config.save_steps.given() ? 1
                                           : 0,
      .keep_last = config.keep_last.if_given(),
      .cache = Preparation{config.data_cache.if_given()}.cache_folder(),
      .cache_bytes = 2 * stored_bytes(find_data_files(*config.data, Use::kTraining))};
}

Json bytes_by_category(const MemoryUsage& usage, Memory memory) {
  Json bytes;
  // The output's field for each Category.
  constexpr std::array kKeys = {"weights", "gradients",   "optimizer", "slots",
                                "staging", "activations", "cache"};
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

// Returns a step's estimated seconds; null for a GPU of which only the memory is known.
using StepTimer = std::function<Json(const MemorySettings& settings)>;

Json to_json(const Verdict& verdict, const Capacity& capacity, const StepTimer& seconds_of) {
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
                  {"same_mathematics", suggestion.same_mathematics},
                  {"step_seconds", seconds_of(suggestion.settings)}});
    result["suggestions"].push_back(entry);
  }
  return result;
}

void explain_gather_buffers(const Placement& placement, const Footprint& footprint, Log& log) {
  const std::optional<ExpertTensors> experts = placement.stored.architecture.expert_tensors();
  const int64_t bytes = footprint.rank.of(Memory::kDevice, Category::kGatherBuffers);
  if (!experts || bytes == 0 || placement.position.experts.size > 1) return;
  log.note(formatted(
      "an all-gather buffer holds a whole layer, with all its {} experts, so those buffers take {} "
      "on each rank, however many ranks there are. Only expert or tensor parallelism makes them "
      "smaller",
      experts->count, human_bytes(bytes)));
}

Json step_of(FootprintEstimator& estimator, const MemorySettings& settings, const Json& seconds) {
  const Traffic traffic = traffic_of(estimator, settings);
  const StepShape step(settings, settings.passes.value(), estimator.workload().typical.sample);
  return {{"passes", step.passes},
          {"seconds", seconds},
          {"tokens", step.tokens * settings.batch.data_ranks},
          {"within_hosts_bytes", traffic.within_hosts},
          {"between_hosts_bytes", traffic.between_hosts},
          {"pcie_bytes", traffic.to_and_from_host}};
}

Json with_model_and_device(Json result, const Placement& placement, const Verdict& verdict) {
  const DeviceKind& device = placement.device;
  result.update({{"parameters", placement.parameter_counts().all},
                 {"gpu", device.gpu},
                 {"context_bytes", device.gpu ? kContextBytes : 0},
                 {"nccl_bytes", verdict.footprint.nccl_bytes}});
  return result;
}

Json plan_generation(const Placement& placement, int64_t prompt, const FreeMemory& free_memory,
                     Log& log) {
  constexpr int64_t kManyPrompts = 1 << 16;
  const GenerationSettings settings =
      decide_generation(placement.config, placement.stored.files, log);
  const int64_t limit = settings.new_tokens(/*is_chat=*/false);
  GenerationWork work = generation_work_of(placement.config, settings.sampling);
  work.add(prompt, limit, kManyPrompts);
  const Verdict verdict = judge(placement, Work::on(work), free_memory, Seek::kNothing);
  const GenerationBounds bounds =
      plan_as_judged(placement, Work::on(work), verdict, log).generation.value();
  Json result =
      to_json(verdict, free_memory.capacity, [](const MemorySettings&) { return Json(); });
  result.update(
      {{"sequences", bounds.sequences},
       {"cache_tokens", bounds.cache_tokens},
       {"pass_tokens", bounds.prefill_tokens},
       {"run", formatted("{}; up to {} at once of {} + {} tokens, in a cache of {} tokens",
                         placement.summary(), counted(bounds.sequences, "sequence"), prompt, limit,
                         bounds.cache_tokens)}});
  return with_model_and_device(result, placement, verdict);
}

// Every sample, or every prompt, is taken to have `seq_len` tokens.
Work work_for(const Placement& placement, int64_t seq_len) {
  constexpr int64_t kManySteps = 1'000'000;
  if (const std::optional<GenerationSettings>& rollouts = placement.objective.rollouts) {
    GenerationWork prompts = generation_work_of(placement.config, rollouts->sampling);
    prompts.add(seq_len, rollouts->max_new_tokens.value(), 1);
    return Work::on_answers_to(prompts, placement, /*held_out_prompts=*/0, kManySteps);
  }
  const int64_t length = seq_len * placement.objective.traits().sequences_per_record();
  return {.most_tokens_in = [length](int64_t samples) { return samples * length; },
          .total_steps = kManySteps,
          .typical = {length, seq_len}};
}

}  // namespace

Json plan(const RunConfig& given, Log& log) {
  const RunConfig config = with_sizes_of_hosts(given, log);
  Job alone;
  StoredModel model =
      with_new_tokens(open_model(config, StoredParts::kNoWeights, alone, log), config, log);
  const PlannedMachine machine(config);
  const DeviceKind& device = machine.kind();
  const FreeMemory& free_memory = machine.free_memory();
  const int64_t seq_len = seq_len_of(config, model.architecture);
  const bool generates = *config.plans_generation;
  Placement placement = place(config, std::move(model), {device, 0, machine.ranks()},
                              generates ? Purpose::kInference : Purpose::kTraining, log);
  if (generates) return plan_generation(placement, seq_len, free_memory, log);
  Work work = work_for(placement, seq_len);
  if (placement.needs_frozen_model())
    work.frozen = workload_of_frozen(
        place_beside(placement, open_frozen_model(config, StoredParts::kNoWeights, alone, log)));
  const Verdict verdict = *config.auto_fit ? judge_and_adapt(placement, work, free_memory, log)
                                           : judge(placement, work, free_memory, Seek::kFaster);

  FootprintEstimator estimator(workload_of(placement, work, free_memory));
  const StepTimer seconds_of =
      [&, hardware = machine.hardware(estimator.workload().hardware, placement.memory.zero.dtype)](
          const MemorySettings& settings) {
        return hardware ? Json(step_seconds(estimator, settings, *hardware)) : Json();
      };
  Json result = to_json(verdict, free_memory.capacity, seconds_of);
  explain_gather_buffers(placement, verdict.footprint, log);
  const RunPlan planned = plan_as_judged(placement, work, verdict, log);
  result["grad_accum_dtype"] = name_of(planned.engine.zero.sum_dtype());
  result["pass_tokens"] = planned.passes.tokens;
  result["tile_tokens"] = planned.passes.tile_tokens;
  result["head_rows"] =
      head_chunk_rows(placement.stored.architecture.vocabulary, verdict.head_rows);
  if (planned.generation)
    result.update({{"sequences", planned.generation->sequences},
                   {"cache_tokens", planned.generation->cache_tokens}});
  const Json seconds = seconds_of(verdict.settings);
  result["step"] = step_of(estimator, verdict.settings, seconds);
  result["hours"] =
      seconds.is_null() || !config.max_steps.given()
          ? Json()
          : Json(seconds.get<double>() * static_cast<double>(*config.max_steps) / 3600);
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
  result["run"] = formatted("{}; micro-batches of {} x {} tokens; {}", placement.summary(),
                            placement.memory.batch.micro_batch, work.most_tokens_in(1),
                            planned.describe_passes());
  return with_model_and_device(result, placement, verdict);
}

}  // namespace zerotrain
