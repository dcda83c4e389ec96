#include "runtime/planner/footprint.h"

#include "generation/cache.h"
#include "kernels/head_loss.h"
#include "runtime/planner/generation_bounds.h"

namespace zerotrain {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

Allocation activations(int64_t bytes, Memory memory) {
  return {Category::kActivations, ceil_div(bytes, 2), DType::kBf16, {memory}};
}

// The buffers that keep a block's 16-bit gradients precise while they accumulate over tiles.
int64_t tile_accumulation_bytes(const Block& block, const PlannedBatch& tile) {
  int64_t bytes = 0;
  for (const Parameter& parameter : block.parameters()) {
    if (parameter.trainable && tile.element_bytes == 2) bytes += 2 * parameter.size();
  }
  return bytes;
}

// Adds the activations of one pass, by following the block walker. Returns what fragmentation adds
// to the peak: a recomputed block frees its temporaries around the saved inputs, which leaves gaps.
// On a CPU the logits fit in no such gap. On a GPU an input that stays there may take the place
// of the largest tensor, which then needs a new allocation.
int64_t add_activations(MemoryUsage& usage, const Model& model, int first_trained,
                        Recompute recompute, const PlannedBatch& tile, int64_t pass_tokens) {
  PlannedBatch pass = tile;
  pass.tokens = pass_tokens;
  int64_t peak = 0;
  int64_t peak_with_gaps = 0;
  int64_t gaps = 0;
  int64_t largest = 0;  // roughly the logits, or half of a layer's scratch
  int64_t held = 0;     // saved for the backward of earlier blocks
  int64_t on_host = 0;
  int64_t input = 0;
  for (int block = 0; block < std::ssize(model); ++block) {
    ActivationBytes bytes = model[block]->activation_bytes(tile);
    largest = std::max(largest, bytes.scratch / (block + 1 < std::ssize(model) ? 2 : 1));
    if (pass.tokens > tile.tokens) {
      bytes.output = model[block]->activation_bytes(pass).output;
      bytes.scratch += tile_accumulation_bytes(*model[block], tile);
    }
    // The previous block's input is being copied to the host, or back.
    const int64_t in_transit = on_host > 0 ? input : 0;
    const int64_t in_use = held + in_transit + input + bytes.kept + bytes.output + bytes.scratch;
    peak = std::max(peak, in_use);
    peak_with_gaps = std::max(peak, in_use + gaps);  // ends as the head's
    if (block >= first_trained) {
      const bool stashed = recompute == Recompute::kBlockFromHost && block > first_trained &&
                           block + 2 < std::ssize(model);
      (stashed ? on_host : held) += input;
      if (recompute < Recompute::kBlock) {
        held += bytes.kept;
      } else {
        gaps = std::max(gaps, bytes.kept);
      }
    }
    input = bytes.output;
  }
  usage.add(activations(peak, Memory::kDevice));
  usage.add(activations(on_host, Memory::kHost));
  // Inputs on their way to the host do that too, but large activations have allowance enough.
  if (tile.gpu && recompute == Recompute::kBlockFromHost) return std::min(largest, 512 * kMiB);
  if (tile.gpu) return recompute == Recompute::kBlock ? largest : 0;
  return peak_with_gaps - peak;
}

// Without a backward, a block saves no activations, and frees its temporaries as it goes.
int64_t inference_bytes(const Model& model, const PlannedBatch& batch) {
  int64_t peak = 0;
  for (const auto& block : model) {
    const ActivationBytes bytes = block->activation_bytes(batch);
    peak = std::max(peak, bytes.output + std::max(bytes.kept, bytes.scratch));
  }
  return peak;
}

}  // namespace

int64_t idle_device_bytes(const DeviceKind& device) { return device.gpu ? 512 * kMiB : 0; }

int64_t idle_host_bytes(const DeviceKind& device) { return device.gpu ? 1024 * kMiB : 128 * kMiB; }

FootprintEstimator::FootprintEstimator(Workload workload) : workload_(std::move(workload)) {
  if (!workload_.frozen) return;
  Workload own = workload_;
  own.architecture = workload_.frozen->architecture;
  own.partition_rules = workload_.frozen->partition_rules;
  own.generation.reset();
  own.frozen.reset();
  frozen_ = std::make_unique<FootprintEstimator>(std::move(own));
}

MemorySettings FootprintEstimator::settings_of_frozen(const MemorySettings& trained) const {
  MemorySettings settings = trained;
  settings.passes = trained.passes.value_or(minimal_passes(trained));
  settings.tuning = workload_.frozen.value().tuning;
  settings.recompute = Recompute::kNone;
  settings.zero.training = false;
  settings.zero.live_parameters = settings.zero.frozen_groups_on_host = 0;
  if (!workload_.frozen->architecture.expert_tensors()) settings.grid.experts = 1;
  return settings;
}

const Model& FootprintEstimator::model_for(const MemorySettings& settings) {
  if (frozen_) frozen_->part_for(settings_of_frozen(settings), 0);
  return part_for(settings, 0);
}

int64_t FootprintEstimator::most_tokens_in(int64_t samples) const {
  return workload_.most_tokens_in ? workload_.most_tokens_in(samples) : 0;
}

int64_t FootprintEstimator::step_tokens(const MemorySettings& settings) const {
  if (!workload_.most_tokens_in) return INT64_MAX;
  return most_tokens_in(settings.batch.micro_batch *
                        (settings.zero.training ? settings.micro_batches() : kEvaluatedAtOnce));
}

int64_t FootprintEstimator::ample_tile_tokens(const MemorySettings& settings) {
  if (!workload_.own_blocks.empty() || !settings.zero.training)
    return settings.grid.sequence * kAmpleTokens;
  return settings.grid.sequence *
         cost_of(model_for(settings), {.tokens = 1, .gpu = workload_.device.gpu}).ample_tokens;
}

PassBounds FootprintEstimator::minimal_passes(const MemorySettings& settings) const {
  const auto& [tokens, tile_tokens, head_rows] = settings.wanted;
  if (tokens == 0 || workload_.only_generates() || !workload_.own_blocks.empty()) return {};
  const int64_t least = std::clamp<int64_t>(most_tokens_in(settings.batch.micro_batch), 1,
                                            tokens.value_or(INT64_MAX));
  const bool recomputes = settings.recompute >= Recompute::kBlock;
  return {least, recomputes ? std::min(least, tile_tokens.value_or(least)) : least};
}

bool FootprintEstimator::accumulates(const MemorySettings& settings) const {
  const PassBounds passes = settings.passes.value_or(minimal_passes(settings));
  if (!passes.fills() || !workload_.most_tokens_in) return settings.micro_batches() > 1;
  return settings.batch.micro_batch * settings.micro_batches() > 1 &&
         passes.tokens < step_tokens(settings);
}

int64_t FootprintEstimator::head_rows_of(const MemorySettings& settings) const {
  const std::optional<int64_t>& wanted = settings.wanted.head_rows;
  if (settings.head_rows > 0 || !wanted || !workload_.own_blocks.empty()) return settings.head_rows;
  return std::min(*wanted, head_chunk_rows(workload_.architecture.vocabulary));
}

FootprintEstimator::PartKey FootprintEstimator::key_of(const MemorySettings& settings,
                                                       int tensor_rank) {
  return {settings.grid, tensor_rank, settings.tuning.lora.has_value(), settings.tuning.quantize};
}

const Model& FootprintEstimator::part_for(const MemorySettings& settings, int tensor_rank) {
  if (!workload_.own_blocks.empty()) return workload_.own_blocks;
  Model& part = parts_[key_of(settings, tensor_rank)];
  if (part.empty()) {
    part = build_language_model(
        workload_.architecture,
        {MeshPosition::of(tensor_rank, settings.ranks(), settings.grid), workload_.partition_rules},
        settings.tuning);
  }
  return part;
}

const std::vector<FootprintEstimator::RanksAlike>& FootprintEstimator::ranks_alike(
    const MemorySettings& settings) {
  if (const auto known = ranks_alike_.find(settings.grid.tensor); known != ranks_alike_.end())
    return known->second;
  std::map<std::vector<Shape>, RanksAlike> by_shapes;
  for (int rank = 0; rank < settings.grid.tensor; ++rank) {
    std::vector<Shape> shapes;
    for (const auto& block : part_for(settings, rank))
      std::ranges::transform(block->parameters(), std::back_inserter(shapes), &Parameter::shape);
    by_shapes[shapes].push_back(rank);
  }
  std::vector<RanksAlike>& sets = ranks_alike_[settings.grid.tensor];
  for (auto& [shapes, ranks] : by_shapes) sets.push_back(std::move(ranks));
  return sets;
}

const FootprintEstimator::RankState& FootprintEstimator::state_for(const MemorySettings& settings,
                                                                   int tensor_rank,
                                                                   std::optional<Range> stage) {
  ZeroOptions zero = stage ? unsharded(settings.zero) : settings.zero;
  const Model& model = part_for(settings, tensor_rank);
  const Range blocks = stage.value_or(Range{0, std::ssize(model)});
  zero.accumulates = accumulates(settings) && settings.precise_accumulation;
  const StateKey key{key_of(settings, tensor_rank),
                     blocks.begin,
                     blocks.end,
                     zero.stage,
                     zero.shard_size,
                     zero.optimizer_place.memory,
                     zero.weights_place.memory,
                     zero.frozen_groups_on_host,
                     zero.live_parameters,
                     zero.accumulates,
                     zero.sum_dtype(),
                     zero.master_dtype,
                     zero.moment_dtype,
                     zero.has_8bit_moments};
  if (const auto known = states_.find(key); known != states_.end()) return known->second;
  Layout layout(blocks_in(model, blocks), zero,
                MeshPosition::of(tensor_rank, settings.ranks(), settings.grid));
  const MemoryUsage usage = layout.usage();
  return states_.emplace(key, RankState{std::move(layout), usage}).first->second;
}

int64_t FootprintEstimator::overhead_for(const MemorySettings& settings,
                                         int64_t activations) const {
  // The CUDA context, cuBLAS's workspaces, and fragmentation in LibTorch's allocator.
  if (workload_.device.gpu) return kContextBytes + 128 * kMiB + activations / 8;
  // Matmuls' packed operands, two shared-memory mailboxes for each rank of a communicator, and
  // fragmentation.
  const Grid& grid = settings.grid;
  const int shards = settings.zero.shard_size_in_effect().value_or(settings.data_parallel_ranks());
  int64_t mailboxes = 0;
  for (const int ranks : {shards, shards, settings.data_parallel_ranks() / shards, grid.tensor,
                          grid.sequence, grid.experts})
    mailboxes += ranks > 1 ? ranks : 0;
  return (12 + 2 * mailboxes) * kMiB + activations / 32;
}

PlannedBatch FootprintEstimator::planned_batch(const MemorySettings& settings,
                                               int64_t tokens) const {
  return {ceil_div(tokens, settings.grid.sequence),
          size_of(settings.zero.dtype),
          workload_.device.gpu,
          settings.recompute == Recompute::kElementwise,
          settings.precise_accumulation,
          settings.recompute >= Recompute::kBlock,
          head_rows_of(settings),
          settings.zero.dtype == DType::kBf16};
}

int64_t FootprintEstimator::least_activation_bytes(const MemorySettings& settings) {
  if (!settings.zero.training) return 0;
  const Model& model = model_for(settings);
  const auto trains = [](const auto& block) {
    return std::ranges::any_of(block->parameters(), &Parameter::trainable);
  };
  const PlannedBatch batch = planned_batch(settings, most_tokens_in(1));
  MemoryUsage usage;
  add_activations(usage, model,
                  static_cast<int>(std::ranges::find_if(model, trains) - model.begin()),
                  settings.recompute, batch, batch.tokens);
  return usage.of(Memory::kDevice);
}

std::pair<MemoryUsage, int64_t> FootprintEstimator::usage_in_passes(const MemorySettings& settings,
                                                                    int tensor_rank) {
  const PassBounds passes = settings.passes.value_or(minimal_passes(settings));
  const int64_t at_least = most_tokens_in(passes.fills() ? 1 : settings.batch.micro_batch);
  const PlannedBatch batch = planned_batch(settings, std::max(at_least, passes.tile_tokens));
  const Model& model = part_for(settings, tensor_rank);
  const RankState& state = state_for(settings, tensor_rank);
  MemoryUsage usage = state.usage;
  if (!settings.zero.training) {
    usage.add(activations(inference_bytes(model, batch), Memory::kDevice));
    return {usage, 0};
  }
  const int64_t gaps =
      add_activations(usage, model, state.layout.first_trained_block, settings.recompute, batch,
                      planned_batch(settings, passes.tokens).tokens);
  return {usage, gaps};
}

// Of the stage that needs the most.
MemoryUsage FootprintEstimator::usage_in_generation(const MemorySettings& settings,
                                                    int tensor_rank) {
  // The fp32 copies of the logits that sampling may have at once.
  constexpr int64_t kLogitCopies = 2;
  constexpr int64_t kLogitCopiesWithPenalty = 5;
  const GenerationWork& work = workload_.generation.value();
  const GenerationBounds bounds = settings.generation.value_or(least_bounds(work));
  const Model& model = part_for(settings, tensor_rank);
  const MeshPosition position = MeshPosition::of(tensor_rank, settings.ranks(), settings.grid);
  const int stages = PipelinePosition::of(position, settings.zero).stages.size;
  const int64_t vocabulary = workload_.architecture.vocabulary;
  // Sequence parallelism does not divide these tokens.
  PlannedBatch batch =
      planned_batch(settings, bounds.tokens_in_a_pass(stages) * settings.grid.sequence);
  batch.head_rows = 1;
  MemoryUsage worst;
  for (const Range range : blocks_of_stages(model, stages)) {
    const bool is_last = range.end == std::ssize(model);
    const Model blocks = blocks_in(model, range);
    const RankState& state =
        state_for(settings, tensor_rank, work.borrows_engine ? std::nullopt : std::optional(range));
    MemoryUsage usage = state.usage;
    for (const int group : groups_to_hold(
             state.layout, work.borrows_engine ? range : Range{0, range.size()}, bounds.held_bytes))
      usage.add(allocation_to_hold(state.layout, group));
    for (const Allocation& cached : cache_allocations(
             blocks, {bounds, settings.zero.dtype, is_last && work.marks_tokens ? vocabulary : 0}))
      usage.add(cached);
    const int64_t logits = (work.marks_tokens ? kLogitCopiesWithPenalty : kLogitCopies) *
                           bounds.decodes_in_a_pass(stages) * vocabulary * size_of(DType::kFp32);
    usage.add(
        activations(inference_bytes(blocks, batch) + (is_last ? logits : 0), Memory::kDevice));
    if (stages > 1) {
      PlannedBatch sent = batch;
      sent.recompute_block = true;  // which counts all that a layer passes on
      usage.add(
          {Category::kStaging, cost_of(*model[model.size() - 2], sent).output_bytes, DType::kBf16});
    }
    if (usage.of(Memory::kDevice) >= worst.of(Memory::kDevice)) worst = usage;
  }
  return worst;
}

// Its first tensor-parallel rank stands for all of them.
MemoryUsage FootprintEstimator::frozen_state(const MemorySettings& settings) {
  const RankState& state = frozen_->state_for(settings_of_frozen(settings), 0);
  MemoryUsage usage = state.usage;
  if (!workload_.frozen.value().is_teacher) return usage;
  const int64_t blocks = std::ssize(state.layout.blocks);
  for (const int group : groups_to_hold(state.layout, {blocks - 1, blocks}, INT64_MAX))
    usage.add(allocation_to_hold(state.layout, group));
  return usage;
}

// The frozen model runs between the trained model's passes, on all the tiles of one. A teacher's
// outputs then stay, and its logits for a chunk exist in the compute dtype and in fp32.
void FootprintEstimator::add_frozen_activations(MemoryUsage& usage,
                                                const MemorySettings& settings) {
  const MemorySettings own = settings_of_frozen(settings);
  const Architecture& model = workload_.frozen.value().architecture;
  const int64_t least = most_tokens_in(own.passes->fills() ? 1 : own.batch.micro_batch);
  const PlannedBatch tile = planned_batch(own, std::max(least, own.passes->tile_tokens));
  const int64_t outputs =
      std::max(least, own.passes->tokens) * model.hidden_size * tile.element_bytes;
  const int64_t trained = usage.of(Memory::kDevice, Category::kActivations);
  int64_t beside = 0;
  if (workload_.frozen->is_teacher) {
    const int64_t rows =
        std::min(tile.tokens, head_chunk_rows(workload_.architecture.vocabulary, tile.head_rows));
    const int64_t copies = settings.grid.tensor > 1 || model.logit_softcap > 0 ? 3 : 2;
    beside = outputs + rows * model.vocabulary * copies * size_of(DType::kFp32);
  }
  const int64_t alone = inference_bytes(frozen_->part_for(own, 0), tile) + 2 * outputs;
  usage.add(activations(std::max(beside, alone - trained), Memory::kDevice));
}

std::pair<MemoryUsage, int64_t> FootprintEstimator::peak_usage(const MemorySettings& settings,
                                                               int tensor_rank) {
  if (workload_.only_generates()) return {usage_in_generation(settings, tensor_rank), 0};
  auto [usage, gaps] = usage_in_passes(settings, tensor_rank);
  if (frozen_) add_frozen_activations(usage, settings);
  if (workload_.generation) {
    const auto peak_of = [&](const MemoryUsage& phase) {
      return phase.of(Memory::kDevice) +
             overhead_for(settings, phase.of(Memory::kDevice, Category::kActivations));
    };
    MemoryUsage generating = usage_in_generation(settings, tensor_rank);
    generating.add(activations(usage.of(Memory::kHost, Category::kActivations), Memory::kHost));
    if (peak_of(generating) > peak_of(usage) + gaps)
      std::tie(usage, gaps) = std::pair(generating, 0);
  }
  if (frozen_) usage.add(frozen_state(settings));
  return {usage, gaps};
}

Footprint FootprintEstimator::estimate(const MemorySettings& settings) {
  Footprint worst;
  if (workload_.device.gpu) {
    const int64_t estimate = nccl_device_bytes(settings.mesh_options(), settings.ranks());
    worst.nccl_bytes = std::max<int64_t>(estimate + workload_.nccl_correction, 0);
  }
  for (const RanksAlike& alike : ranks_alike(settings)) {
    const auto [rank, gaps] = peak_usage(settings, alike.front());
    const int64_t overhead =
        overhead_for(settings, rank.of(Memory::kDevice, Category::kActivations)) + gaps +
        worst.nccl_bytes + (workload_.device.gpu ? rank.page_padding() : 0);
    const int64_t device = rank.of(Memory::kDevice) + overhead;
    if (device > worst.device_bytes)
      std::tie(worst.rank, worst.overhead, worst.device_bytes) = std::tie(rank, overhead, device);

    int64_t ranks = 0;
    for (const int part : alike)
      ranks += even_share(workload_.local_ranks, settings.grid.tensor, part).size();
    worst.host_bytes += ranks * (idle_host_bytes(workload_.device) + rank.of(Memory::kHost) +
                                 (workload_.device.gpu ? 0 : device));
    worst.pinned_bytes += workload_.device.gpu ? ranks * rank.pinned() : 0;
    worst.disk_bytes += ranks * rank.of(Memory::kDisk);
  }
  return worst;
}

}  // namespace zerotrain
