#include "runtime/setup/placement.h"

#include "data/readers/finding.h"
#include "models/initial_weights.h"
#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

// The hidden size that "auto" settings assume for a user's own blocks.
constexpr int64_t kDefaultHiddenSize = 4096;

std::string human_count(int64_t count) {
  const auto amount = static_cast<double>(count);
  if (amount >= 1e9) return formatted("{:.2f}B", amount / 1e9);
  return amount >= 1e6 ? formatted("{:.1f}M", amount / 1e6) : std::to_string(count);
}

// `placement` must have its grid and its tuning already.
Placement with_model_built(Placement placement) {
  placement.model = build_language_model(placement.stored.architecture,
                                         {placement.position, placement.partition_rules},
                                         placement.memory.tuning);
  return placement;
}

Placement with_grid_decided(Placement placement, int rank, int ranks, Log& log) {
  auto [position, rules] =
      decide_parallelism(placement.config, placement.stored.architecture, rank, ranks, log);
  placement.position = position;
  placement.partition_rules = std::move(rules);
  return with_model_built(std::move(placement));
}

// `placement` must have its model and its tuning already.
Placement with_memory_decided(Placement placement, bool training, Log& log) {
  RunConfig& config = placement.config;
  const bool is_pretrained = placement.is_language_model() && !(training && *config.from_scratch);
  const DType dtype =
      decide_precision(config, placement.device, log,
                       is_pretrained ? std::optional(placement.stored.dtype()) : std::nullopt);
  if (placement.memory.tuning.fp8) check_fp8(config, placement.device, dtype, placement.model, log);
  std::optional<OptimizerOptions> optimizer;
  if (training) {
    optimizer = placement.optimizer = decide_optimizer(config);
  } else {
    config.global_batch.reset();  // no step is taken, so it need not fit these ranks
  }
  const int64_t hidden_size = placement.is_language_model()
                                  ? placement.stored.architecture.hidden_size
                                  : kDefaultHiddenSize;
  placement.memory = {
      .grid = placement.position.grid(),
      .zero = decide_zero(config, dtype, placement.position, hidden_size, optimizer, log),
      .recompute = training ? decide_recompute(config, log) : Recompute::kNone,
      .batch = decide_batch(config, placement.position, log),
      .answers = placement.objective.rollouts.value_or(GenerationSettings()).answers,
      .tuning = placement.memory.tuning,
      .wanted = wanted_passes(config)};
  if (training && config.tile_tokens.is_imposed() && placement.memory.recompute < Recompute::kBlock)
    log.note("--tile-tokens has no effect without --recompute");
  return placement;
}

}  // namespace

WantedPasses wanted_passes(const RunConfig& config) {
  return {config.pass_tokens.if_given(), config.tile_tokens.if_given(),
          config.head_rows.if_given()};
}

Placement place(RunConfig config, StoredModel stored, const RankInfo& rank_info, Purpose purpose,
                Log& log) {
  const bool training = purpose == Purpose::kTraining;
  if (!stored.base.revision.empty()) config.revision.set(stored.base.revision);
  const ObjectiveOptions objective = decide_objective(config, stored, training, log);
  if (stored.adapter && stored.adapter->trained_on.nf4 && !config.quantize_base.given()) {
    config.quantize_base.set("nf4");
    log.note("the base is quantised to NF4, as it was when the adapter was trained");
  }
  if (training && stored.adapter && stored.adapter->loses_dropout)
    log.warning("the adapter's lora_dropout has no effect, since it adapts experts");
  const Tuning tuning = decide_tuning(config, stored, training);
  Placement placement = with_grid_decided({.config = std::move(config),
                                           .stored = std::move(stored),
                                           .device = rank_info.device,
                                           .memory = {.tuning = tuning},
                                           .objective = objective},
                                          rank_info.rank, rank_info.ranks, log);
  if (training) check_new_rows_train(placement.config, placement.stored, placement.model, tuning);
  return with_memory_decided(std::move(placement), training, log);
}

Placement place(RunConfig config, Model blocks, const RankInfo& rank_info, Purpose purpose,
                Log& log) {
  refuse_all("it is for language models, and these are your own blocks", config.model,
             config.adapter, config.lora_rank, config.freeze, config.quantize_base, config.fp8,
             config.pass_tokens, config.tile_tokens, config.add_tokens);
  const Grid grid = config.grid();
  for (const auto& [size, setting] : {std::pair(grid.tensor, &config.tensor_size),
                                      {grid.sequence, &config.sequence_size},
                                      {grid.experts, &config.expert_size}}) {
    if (size > 1) setting->reject("only language models support this parallelism. Remove it");
  }
  for (std::shared_ptr<const Block>& block : blocks) {
    if (std::shared_ptr<const Block> own = block->copy_for_engine()) block = std::move(own);
  }
  return with_memory_decided({.config = std::move(config),
                              .device = rank_info.device,
                              .position = MeshPosition::of(rank_info.rank, rank_info.ranks),
                              .model = std::move(blocks)},
                             purpose == Purpose::kTraining, log);
}

Placement with_token_rows(Placement placement, TokenRowIds rows) {
  placement.memory.tuning.lora.value().token_rows = std::move(rows);
  return with_model_built(std::move(placement));
}

Placement with_changes(Placement placement, const std::vector<AnySetting>& changes) {
  for (const AnySetting& change : changes) placement.config.impose(change, "--auto-fit");
  const bool training = placement.trains();
  Log silent;  // the first placement has logged these notes
  if (const MeshPosition before = placement.position; placement.config.grid() != before.grid())
    placement = with_grid_decided(std::move(placement), before.rank(), before.ranks(), silent);
  return with_memory_decided(std::move(placement), training, silent);
}

SliceSource Placement::starting_weights(uint64_t seed) const {
  return [this, rows = lora().value_or(LoraOptions()).token_rows,
          fresh = std::make_shared<InitialWeights>(model, seed)](const Slice& slice, DType dtype,
                                                                 void* target) {
    if (!stored.read(slice, rows, dtype, target)) fresh->read(slice, dtype, target);
  };
}

Placement::ParameterCounts Placement::parameter_counts() const {
  std::set<std::string> buffers;  // as PyTorch calls them, which does not count them
  for (const auto& block : model) {
    for (const Parameter& parameter : block->parameters()) {
      if (parameter.constant) buffers.insert(parameter.name);
    }
  }
  ParameterCounts counts;
  for (const TensorSpec& tensor : tensors_of(model)) {
    if (buffers.contains(tensor.name)) continue;
    counts.all += element_count(tensor.shape);
    if (tensor.trainable) counts.trained += element_count(tensor.shape);
  }
  return counts;
}

std::string Placement::summary() const {
  const ZeroOptions& zero = memory.zero;
  const auto [parameters, trained] = parameter_counts();
  std::string text = formatted("{} with {} parameters{} on {} ({}), ZeRO stage {}",
                               stored.architecture.model_type, human_count(parameters),
                               zero.training && trained < parameters
                                   ? formatted(", {} of them trained,", human_count(trained))
                                   : "",
                               counted(position.ranks(), "rank"), device.name, zero.stage);
  if (const auto size = zero.shard_size_in_effect()) text += formatted(" in groups of {}", *size);
  for (const auto& [view, axis] : {std::pair(position.tensor, "tensor"),
                                   {position.sequence, "sequence"},
                                   {position.experts, "expert"}}) {
    if (view.size > 1) text += formatted(", {}-parallel {}", axis, view.size);
  }
  if (zero.offloads_optimizer())
    text += ", optimizer on " + config.optimizer_device.name_of_choice(zero.optimizer_place.memory);
  if (zero.offloads_weights())
    text += ", weights on " + config.weights_device.name_of_choice(zero.weights_place.memory);
  return formatted("{}, {}{}", text, name_of(zero.dtype),
                   memory.tuning.fp8 ? " with FP8 matmuls" : "");
}

Inputs Placement::inputs() const {
  Inputs all;
  for (const Path& folder : stored.folders) all.add(folder, "its model");
  for (const Path& file : find_data_files(*config.data, Use::kTraining)) all.add(file, "--data");
  for (const Path& file : find_data_files(*config.eval_data, Use::kHeldOut))
    all.add(file, "--eval-data");
  if (config.reference.given()) all.add(*config.reference, "--reference");
  if (config.teacher.given()) all.add(*config.teacher, "--teacher");
  for (const RewardSpec& reward : objective.rewards) {
    if (reward.kind == RewardSpec::Kind::kOfFile) all.add(reward.argument, "--reward");
  }
  if (config.chat_template.given()) all.add(*config.chat_template, "--chat-template");
  for (const std::optional<Path>& file : {config.file, config.arguments_file}) {
    if (file) all.add(*file, "--config");
  }
  return all;
}

}  // namespace zerotrain
