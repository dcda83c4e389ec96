#include "runtime/planner/suggestion.h"

#include "runtime/config/run_config.h"

namespace zerotrain {
namespace {

std::string describe_place(std::string_view what, Memory memory) {
  return memory == Memory::kDevice
             ? formatted("the {} not offloaded", what)
             : formatted("the {} offloaded to {}", what, memory == Memory::kHost ? "RAM" : "disk");
}

}  // namespace

std::vector<AnySetting> changes_of_grid(Grid now, Grid other) {
  const RunConfig& table = declared_settings();
  std::vector<AnySetting> changes;
  if (other.tensor != now.tensor) changes.push_back(table.tensor_size.with(other.tensor));
  if (other.sequence != now.sequence) changes.push_back(table.sequence_size.with(other.sequence));
  if (other.experts != now.experts) {
    if (now.experts == 1) changes.push_back(table.expert_parallel.with(true));
    changes.push_back(table.expert_size.with(other.experts));
  }
  return changes;
}

Suggestion::Suggestion(const MemorySettings& now, Candidate better) : Candidate(std::move(better)) {
  std::vector<std::string> words;
  const RunConfig& table = declared_settings();
  const auto change = [&](bool differs, const AnySetting& setting, std::string word) {
    if (!differs) return;
    changes.push_back(setting);
    if (!word.empty()) words.push_back(std::move(word));
  };
  change(settings.tuning.lora && !now.tuning.lora, table.lora_rank.with(kSuggestedLoraRank), "");
  change(settings.tuning.quantize != now.tuning.quantize, table.quantize_base.with("nf4"),
         "a 4-bit base");
  const bool in_bf16 = settings.zero.moment_dtype != now.zero.moment_dtype;
  change(settings.zero.master_dtype != now.zero.master_dtype, table.bf16_masters.with(true),
         in_bf16 ? "" : "16-bit master weights");
  change(in_bf16, table.bf16_moments.with(true), "16-bit optimizer state");
  change(settings.zero.has_8bit_moments != now.zero.has_8bit_moments, table.optimizer_bits.with(8),
         "8-bit moments");
  same_mathematics = changes.empty();
  change(settings.zero.stage != now.zero.stage, table.stage.with(settings.zero.stage),
         formatted("stage {}", settings.zero.stage));
  std::ranges::move(changes_of_grid(now.grid, settings.grid), std::back_inserter(changes));
  for (const auto& [size, axis] : {std::pair(&Grid::tensor, "tensor"),
                                   {&Grid::sequence, "sequence"},
                                   {&Grid::experts, "expert"}}) {
    if (settings.grid.*size == now.grid.*size) continue;
    words.push_back(settings.grid.*size == 1
                        ? formatted("no {} parallelism", axis)
                        : formatted("{} parallelism over {} ranks", axis, settings.grid.*size));
  }
  const int shards = settings.zero.shard_size.value_or(settings.data_parallel_ranks());
  change(settings.zero.shard_size != now.zero.shard_size, table.shard_size.with(shards),
         "state sharded in groups of " + counted(shards, "rank"));
  for (const auto& [place, setting, what] :
       {std::tuple(&ZeroOptions::optimizer_place, &table.optimizer_device, "optimizer"),
        {&ZeroOptions::weights_place, &table.weights_device, "weights"}}) {
    const Memory memory = (settings.zero.*place).memory;
    change(memory != (now.zero.*place).memory, setting->with(memory), describe_place(what, memory));
  }
  const Recompute level = std::min(settings.recompute, Recompute::kBlock);
  const bool stashes = settings.recompute == Recompute::kBlockFromHost;
  const bool stashed = now.recompute == Recompute::kBlockFromHost;
  constexpr std::array kLevels = {"no recomputation", "elementwise recomputation", "recomputation"};
  change(stashed ? !stashes : level != now.recompute, table.recompute_level.with(level),
         kLevels.at(static_cast<size_t>(level)));
  change(stashes != stashed, table.cpu_checkpointing.with(stashes),
         stashes ? "block inputs in RAM" : "");
  const bool smaller = settings.batch.micro_batch != now.batch.micro_batch;
  change(smaller, table.micro_batch.with(settings.batch.micro_batch),
         formatted("micro-batches of {}", settings.batch.micro_batch));
  change(settings.batch != now.batch && now.zero.training,
         table.grad_accum.with(settings.batch.accumulation), "");

  const char* kind = !now.zero.training               ? "inference"
                     : settings.tuning.lora           ? "LoRA"
                     : settings.tuning.freeze.empty() ? "a full fine-tune"
                                                      : "the same fine-tune";
  summary = words.empty() ? kind : formatted("{} with {}", kind, join(words));
}

std::string Suggestion::flags() const {
  std::vector<std::string> words;
  for (const AnySetting& change : changes)
    std::ranges::copy(change.as_arguments(), std::back_inserter(words));
  return join(words, " ");
}

std::string Suggestion::describe() const {
  return formatted("{}: {} a rank, and {} of RAM{}", summary, human_bytes(footprint.device_bytes),
                   human_bytes(footprint.host_bytes),
                   footprint.disk_bytes > 0
                       ? formatted(" and {} of disk", human_bytes(footprint.disk_bytes))
                       : "");
}

}  // namespace zerotrain
