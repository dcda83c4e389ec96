#include "runtime/setup/run_plan.h"

#include <numeric>

#include "models/metric_accumulators.h"
#include "runtime/config/decide.h"
#include "runtime/planner/generation_bounds.h"

namespace zerotrain {
namespace {

// Returns the greatest --seq-len that fits and is shorter than the longest record; nothing if there
// is none.
std::optional<int64_t> length_that_fits(const Placement& placement, Work work,
                                        const FreeMemory& free_memory) {
  const Dataset& dataset = *work.dataset;
  const Provenance& provenance = dataset.provenance();
  int64_t length = 0;
  work.most_tokens_in = [&, fills =
                                *placement.config.packing || provenance.has_text](int64_t samples) {
    return fills ? samples * length
                 : dataset.most_tokens_if_truncated(
                       samples, length * placement.objective.traits().sequences_per_record());
  };
  FootprintEstimator estimator(workload_of(placement, work, free_memory));
  MemorySettings settings = placement.memory;
  settings.zero.live_parameters = 0;
  if (!settings.zero.accumulation_dtype) settings.zero.accumulation_dtype = settings.zero.dtype;
  int64_t fits = 1;
  int64_t too_long = provenance.longest.empty() ? 0 : provenance.longest.front().tokens;
  while (too_long - fits > 1) {
    length = std::midpoint(fits, too_long);
    (free_memory.capacity.holds(estimator.estimate(settings)) ? fits : too_long) = length;
  }
  return fits > 1 ? std::optional(fits) : std::nullopt;
}

[[noreturn]] void refuse_to_run(Verdict verdict, const Placement& placement, const Work& work,
                                const FreeMemory& free_memory) {
  const std::optional<int64_t> length =
      work.dataset != nullptr ? length_that_fits(placement, work, free_memory) : std::nullopt;
  if (length) {
    verdict.reason += formatted(
        " It would fit with --seq-len {}, which truncates longer records; add --too-long drop to "
        "leave them out instead. {}.",
        *length, work.dataset->provenance().describe_longer_than(*length).value());
  }
  const bool offers_auto_fit = placement.trains() && verdict.fastest_equivalent() != nullptr;
  const std::string explanation =
      formatted("{}\n{}--no-fit-check tries anyway.", explain(verdict),
                offers_auto_fit ? "--auto-fit takes the first that trains the same tensors; " : "");
  if (length) throw RecordsTooLong(explanation, *length);
  throw CapacityError("{}", explanation);
}

// A few samples, spread evenly over the dataset.
std::vector<int64_t> typical_samples(const Dataset& dataset) {
  constexpr int64_t kLookedAt = 64;
  std::vector<int64_t> indices(std::min(dataset.size(), kLookedAt));
  for (int64_t i = 0; i < std::ssize(indices); ++i)
    indices[i] = i * dataset.size() / std::ssize(indices);
  return indices;
}

// The lengths of the sequences in each tile that the typical samples would fill.
std::vector<std::vector<int64_t>> typical_tiles(const Placement& placement, const Dataset& dataset,
                                                PassBounds passes) {
  const int64_t capacity = passes.fills() ? passes.tile_tokens : placement.memory.batch.micro_batch;
  std::vector<std::vector<int64_t>> tiles;
  int64_t room = 0;
  for (const int64_t index : typical_samples(dataset)) {
    const int64_t size = passes.fills() ? dataset.size_of_sample(index).tokens : 1;
    if (size > room) {
      tiles.emplace_back();
      room = capacity;
    }
    room -= size;
    for (const Sequence& sequence : dataset[index])
      tiles.back().push_back(std::ssize(sequence.tokens));
    dataset.release_pages();
  }
  return tiles;
}

// Returns the number and length of the sequences in a typical tile, if nearly all samples are one
// sequence of the same length.
std::optional<EqualSequences> equal_sequences(const Placement& placement, const Dataset& dataset,
                                              PassBounds passes) {
  const std::vector<int64_t> looked_at = typical_samples(dataset);
  std::map<int64_t, int64_t> samples_of_length;
  for (const int64_t index : looked_at) {
    const SampleSize& sample = dataset.size_of_sample(index);
    const int64_t length = sample.tokens;
    if (sample.sequences == 1 && 10 * ++samples_of_length[length] > 9 * std::ssize(looked_at)) {
      return EqualSequences{passes.fills() ? std::max<int64_t>(passes.tile_tokens / length, 1)
                                           : placement.memory.batch.micro_batch,
                            length};
    }
  }
  return std::nullopt;
}

AttentionOptions decide_attention(const Placement& placement, const Work& work, PassBounds passes) {
  const RunConfig& config = placement.config;
  const Architecture& model = placement.stored.architecture;
  const int parts = placement.position.tensor.size * placement.position.sequence.size;
  const bool trains_on_data = placement.trains() && work.dataset != nullptr;
  const AttentionChoice forced = placement.trains() ? *config.attention : AttentionChoice::kFaster;
  AttentionOptions options{
      .drops = model.dropout.attention > 0 && !*config.no_dropout && placement.trains(),
      .choice =
          forced == AttentionChoice::kFaster ? placement.attention_before.value_or(forced) : forced,
      .forced = forced != AttentionChoice::kFaster};
  if (trains_on_data) {
    options.equal = equal_sequences(placement, *work.dataset, passes);
    options.tiles = typical_tiles(placement, *work.dataset, passes);
    options.longest = work.dataset->most_tokens_in(1);
  }
  for (const SublayerTraits& sublayer : model.traits()) {
    if (!sublayer.attention) continue;
    const AttentionNeeds& layer = *sublayer.attention;
    if (options.head_size == 0 || layer.head_size < options.head_size) {
      options.heads = ceil_div(layer.heads, parts);
      options.kv_heads = ceil_div(layer.kv_heads, parts);
      options.head_size = layer.head_size;
    }
    options.widest_head = std::max(options.widest_head, layer.head_size);
    if (layer.scores.window <= options.scores.window) options.scores = layer.scores;
    options.has_sinks |= layer.has_sinks;
  }
  return options;
}

EngineOptions decide_engine(Placement& placement, const Work& work, const Verdict& verdict,
                            Log& log) {
  RunConfig& config = placement.config;
  const ZeroOptions& zero = placement.memory.zero;
  const Architecture& model = placement.stored.architecture;
  const bool has_experts = model.expert_tensors().has_value();
  // A program may generate with any engine.
  KernelFamilies families{.fp8 = placement.memory.tuning.fp8,
                          .decoding = placement.is_language_model() && work.dataset == nullptr};
  for (const SublayerTraits& sublayer : model.traits()) families.add(sublayer.kernels);
  return {.zero = zero,
          .fused_kernels = !*config.no_fused_kernels,
          .attention = decide_attention(placement, work, verdict.settings.passes.value()),
          .kernel_families = families,
          .accumulators = placement.is_language_model() ? accumulator_count(model) : 0,
          .accumulates_in_training = has_experts || placement.objective.traits().has_step_metrics,
          .dropout = !*config.no_dropout,
          .recompute = placement.memory.recompute,
          .head_rows = verdict.head_rows,
          .copy_handicap = {static_cast<double>(config.throttle_copies.value_or(0)),
                            *config.blocking_copies},
          .optimizer = placement.optimizer,
          .schedule = zero.training ? decide_schedule(config, work.total_steps, log) : nullptr,
          .max_gradient_norm = zero.training ? *config.gradient_clipping : 0,
          .loss_scale = zero.training ? decide_loss_scale(config, zero.dtype) : LossScaleOptions(),
          .seed = static_cast<uint64_t>(config.seed.decide())};
}

void record_passes(Placement& placement, const Verdict& verdict, Log& log) {
  const PassBounds& chosen = verdict.settings.passes.value();
  const WantedPasses& wanted = placement.memory.wanted;
  const bool recomputes = placement.memory.recompute >= Recompute::kBlock;
  if (!chosen.fills()) return placement.config.pass_tokens.set(0);
  if (chosen.tokens < std::min(wanted.tokens.value_or(0), verdict.step_tokens)) {
    log.note(formatted(
        "there is not enough memory for passes of {} tokens, so the bound is lowered to {}",
        wanted.tokens.value(), chosen.tokens));
  }
  if (recomputes && chosen.tile_tokens < std::min(wanted.tile_tokens.value_or(0), chosen.tokens)) {
    log.note(formatted(
        "there is not enough memory for tiles of {} tokens, so the bound is lowered to {}",
        wanted.tile_tokens.value(), chosen.tile_tokens));
  }
  placement.config.pass_tokens.set(chosen.tokens);
  if (recomputes) placement.config.tile_tokens.set(chosen.tile_tokens);
}

void record_head_rows(Placement& placement, int64_t chosen, Log& log) {
  if (const auto& wanted = placement.memory.wanted.head_rows;
      wanted && chosen > 0 && chosen < *wanted) {
    log.note(formatted(
        "there is not enough memory for the logits of {} tokens, so the bound is lowered to {}",
        *wanted, chosen));
  }
  if (chosen > 0) placement.config.head_rows.set(chosen);
}

// Layouts are ranked without measuring the machine, so that every rank and every run chooses alike.
// A GPU that has no prices is taken for a usual one with about its memory.
pricing::Hardware usual_hardware(const Placement& placement, const FreeMemory& free_memory) {
  constexpr int64_t kLeastWithNvlink = int64_t{64} << 30;
  if (!placement.device.gpu) return pricing::cpu_rank(/*flops=*/200e9, /*bandwidth=*/20e9);
  const pricing::Hardware* known = pricing::hardware_in(free_memory.device_name);
  const bool is_large = free_memory.capacity.device >= kLeastWithNvlink;
  return *(known != nullptr ? known : pricing::hardware_in(is_large ? "a100" : "l40s"));
}

}  // namespace

std::string RunPlan::describe_passes() const {
  if (!passes.fills()) return "a pass for each micro-batch";
  return formatted("passes of up to {}{}", counted(passes.tokens, "token"),
                   passes.tiles() ? formatted(", in tiles of {}", passes.tile_tokens) : "");
}

BatchPlan RunPlan::training_batches(const Dataset& dataset,
                                    std::optional<uint64_t> shuffle_seed) const {
  return {dataset, grouping(), placement.stored.architecture.hidden_size, shuffle_seed};
}

BatchPlan RunPlan::evaluation_batches(const Dataset& dataset) const {
  Grouping many = grouping();
  many.samples.reset();
  many.shape.accumulation = kEvaluatedAtOnce;
  return {dataset, many, placement.stored.architecture.hidden_size, std::nullopt};
}

Work Work::on(const Dataset& dataset, std::optional<int64_t> total_steps) {
  const SampleSize& total = dataset.total();
  const auto mean = [](int64_t sum, int64_t count) {
    return std::max<int64_t>(sum / std::max<int64_t>(count, 1), 1);
  };
  return {
      .most_tokens_in = std::bind_front(&Dataset::most_tokens_in, &dataset),
      .total_steps = total_steps,
      .dataset = &dataset,
      .typical = {mean(total.tokens, dataset.size()), mean(total.squared_lengths, total.tokens)}};
}

Work Work::on(const GenerationWork& prompts) {
  return {.most_tokens_in = [prompts](int64_t /*samples*/) { return prompts.longest_prompt; },
          .generation = prompts};
}

// The generator is planned for a step's answers, or for more if many held-out prompts can use that.
Work Work::on_answers_to(GenerationWork prompts, const Placement& placement,
                         int64_t held_out_prompts, int64_t total_steps) {
  const int64_t each = placement.memory.answers;
  const int64_t prompt = ceil_div(prompts.prompt_tokens, prompts.answers);
  const int64_t limit = ceil_div(prompts.new_tokens, prompts.answers);
  prompts.answers = each * std::max(placement.memory.batch.global_batch(), held_out_prompts);
  prompts.prompt_tokens = prompts.answers * prompt;
  prompts.new_tokens = prompts.answers * limit;
  prompts.borrows_engine = prompts.is_for_steps = true;
  // Other bounds would make other passes, which round differently.
  if (placement.generation_before && !prompts.most_sequences && !prompts.most_cache_tokens)
    std::tie(prompts.most_sequences, prompts.most_prefill_tokens, prompts.most_cache_tokens) =
        std::tuple_cat(*placement.generation_before);
  return {
      .most_tokens_in = [longest = prompts.longest](int64_t samples) { return samples * longest; },
      .total_steps = total_steps,
      .generation = prompts,
      .typical = {limit + prompt / (placement.objective.shares_prefixes ? each : 1),
                  prompt + limit}};
}

Workload workload_of(const Placement& placement, const Work& work, const FreeMemory& free_memory) {
  const bool is_language_model = placement.is_language_model();
  return {.architecture = placement.stored.architecture,
          .own_blocks = is_language_model ? Model() : placement.model,
          .partition_rules = placement.partition_rules,
          .device = placement.device,
          .hardware = usual_hardware(placement, free_memory),
          .local_ranks = free_memory.local_ranks,
          .nccl_correction = free_memory.nccl_correction,
          .most_tokens_in = work.most_tokens_in,
          .typical = work.typical,
          .pretrained = is_language_model && !*placement.config.from_scratch,
          .generation = work.generation,
          .frozen = work.frozen};
}

Verdict judge(const Placement& placement, const Work& work, const FreeMemory& free_memory,
              Seek seek) {
  FootprintEstimator estimator(workload_of(placement, work, free_memory));
  return judge(estimator, placement.memory, free_memory.capacity, seek);
}

RunPlan plan_as_judged(Placement placement, const Work& work, const Verdict& verdict, Log& log) {
  ZeroOptions& zero = placement.memory.zero;
  const ZeroOptions& judged = verdict.settings.zero;
  zero.live_parameters = judged.live_parameters;
  zero.frozen_groups_on_host = judged.frozen_groups_on_host;
  if (zero.frozen_groups_on_host > 0) {
    log.note(formatted("there is not enough memory for the whole base, so {} of it stay in RAM",
                       human_bytes(verdict.footprint.rank.of(Memory::kHost, Category::kWeights))));
  }
  zero.accumulates = verdict.accumulates;
  if (zero.accumulates && !zero.accumulation_dtype &&
      judged.accumulation_dtype.value_or(DType::kFp32) != DType::kFp32)
    log.note("there is not enough memory to accumulate the gradients in fp32");
  zero.accumulation_dtype = judged.accumulation_dtype;
  record_accumulation_dtype(placement.config, zero, log);
  record_head_rows(placement, verdict.head_rows, log);
  if (placement.is_language_model()) record_passes(placement, verdict, log);
  EngineOptions engine = decide_engine(placement, work, verdict, log);
  std::optional<GenerationBounds> generation;
  if (work.generation)
    generation = verdict.settings.generation.value_or(least_bounds(*work.generation));
  return {std::move(placement), std::move(engine), verdict.settings.passes.value(), generation};
}

Verdict judge_and_adapt(Placement& placement, const Work& work, const FreeMemory& free_memory,
                        Log& log) {
  const bool auto_fit = *placement.config.auto_fit;
  const Verdict verdict = judge(placement, work, free_memory,
                                auto_fit && placement.trains() ? Seek::kFastest : Seek::kNothing);
  const Suggestion* same = verdict.fastest_equivalent();
  if (same == nullptr ||
      !(auto_fit || (verdict.lacks_only_accumulation_memory && !*placement.config.no_fit_check)))
    return verdict;
  log.note(formatted("{} takes {} ({})",
                     auto_fit ? "--auto-fit" : "to free memory for gradient accumulation, this run",
                     same->describe(), same->flags()));
  placement = with_changes(std::move(placement), same->changes);
  return judge(placement, work, free_memory, Seek::kNothing);
}

RunPlan plan_within(const FreeMemory& free_memory, Placement placement, const Work& work,
                    Log& log) {
  const bool skips_fit_check = *placement.config.no_fit_check;
  const Verdict verdict = judge_and_adapt(placement, work, free_memory, log);
  if (!verdict.fits && !skips_fit_check) refuse_to_run(verdict, placement, work, free_memory);
  if (!verdict.fits) log.warning("this run is not expected to fit: " + verdict.reason);
  return plan_as_judged(std::move(placement), work, verdict, log);
}

}  // namespace zerotrain
