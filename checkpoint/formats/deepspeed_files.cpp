#include "checkpoint/formats/deepspeed_files.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace zerotrain {
namespace {

constexpr int64_t kMostDeepSpeedRanks = 1 << 20;

std::string zero_file_name(int data_rank, int tensor_rank, std::string_view kind) {
  return formatted("zero_pp_rank_{}_mp_rank_{:02}_{}_states.pt", data_rank, tensor_rank, kind);
}

// Nothing for a path that is no folder, or that cannot be read.
std::vector<Path> children_of(const Path& folder) {
  std::error_code unreadable;
  return {std::filesystem::directory_iterator(folder, unreadable), {}};
}

bool has_file(const Path& folder, std::string_view start, std::string_view end) {
  return std::ranges::any_of(children_of(folder), [&](const Path& file) {
    const std::string name = file.filename();
    return name.starts_with(start) && name.ends_with(end);
  });
}

bool has_deepspeed_files(const Path& folder) { return has_file(folder, "", "_states.pt"); }

bool is_foreign_checkpoint(const Path& folder) {
  return has_deepspeed_files(folder) || has_file(folder, kTrainerState, "") ||
         has_file(folder, kTrainerOptimizer, "") ||
         std::ranges::any_of(children_of(folder), has_deepspeed_files);
}

}  // namespace

std::optional<Path> find_deepspeed_checkpoint(const Path& path) {
  Path folder = path;
  if (is_regular_file(path / "latest")) {
    std::string tag = read_text_file(path / "latest");
    tag.erase(tag.find_last_not_of(" \r\n") + 1);
    if (!is_inside_folder(tag) || !is_directory(path / tag)) {
      throw InputError("{} names \"{}\", which is not a folder beside it",
                       (path / "latest").string(), tag);
    }
    folder = path / tag;
  }
  return has_deepspeed_files(folder) ? std::optional(folder) : std::nullopt;
}

std::optional<int> step_of_trainer_folder(const Path& folder) {
  constexpr std::string_view kStart = "checkpoint-";
  const std::string name = folder.filename();
  return name.starts_with(kStart) ? parse_count(name.substr(kStart.size())) : std::nullopt;
}

std::vector<Path> list_foreign_checkpoints(const Path& path) {
  std::vector<Path> found = children_of(path);
  std::erase_if(found, [](const Path& folder) {
    return !step_of_trainer_folder(folder) || !is_foreign_checkpoint(folder);
  });
  std::ranges::sort(found, std::greater(), step_of_trainer_folder);
  if (found.empty() && is_foreign_checkpoint(path)) found.push_back(path);
  return found;
}

const PickleNode& OptimizerShard::wrapped() const {
  const PickleNode& before_stage3 = zero()["base_optimizer_state"];
  return before_stage3.is_none() ? zero()["optimizer_state_dict"] : before_stage3;
}

const std::vector<const PickleNode*>& OptimizerShard::parameter_groups() const {
  return wrapped()["param_groups"].items;
}

const std::vector<const PickleNode*>& OptimizerShard::master_weights() const {
  const PickleNode& before_stage3 = zero()["single_partition_of_fp32_groups"];
  return (before_stage3.is_none() ? zero()["fp32_flat_groups"] : before_stage3).items;
}

std::vector<const PickleNode*> OptimizerShard::states() const {
  std::vector<const PickleNode*> found = wrapped().items;  // an elastic checkpoint is this list
  for (const PickleNode* group : parameter_groups()) {
    for (const PickleNode* index : (*group)["params"].items)
      found.push_back(&wrapped()["state"].entry(index->integer));
  }
  return found;
}

std::optional<double> OptimizerShard::updates() const {
  const std::vector<const PickleNode*> all = states();
  return all.empty() ? std::nullopt : file_.scalar((*all[0])["step"]);
}

DeepSpeedFiles::DeepSpeedFiles(Path folder)
    : folder_(std::move(folder)),
      stage3_(exists(folder_ / zero_file_name(0, 0, "model")) ||
              !exists(folder_ / "mp_rank_00_model_states.pt")),
      bf16_(has_file(folder_, "bf16_zero_pp_rank_", "_optim_states.pt")) {
  constexpr std::string_view kLoadAsAModel =
      "Save the model in Hugging Face's format, and give that as --model";
  if (!has_file(folder_, "", "_optim_states.pt")) {
    throw InputError(
        "{} has no optimizer state of ZeRO 1, 2 or 3: its *_optim_states.pt files are gone, or its "
        "run used stage 0. {}",
        folder_.string(), kLoadAsAModel);
  }
  if (exists(folder_ / "offloaded_tensors")) {
    throw InputError(
        "{} keeps its state in the files of NVMe offload, which zerotrain cannot read. {}",
        folder_.string(), kLoadAsAModel);
  }
  const TorchFile model(model_states(0, 0));
  const OptimizerShard first(optimizer_states(0, 0));
  const PickleNode& count = first.zero()["partition_count"];
  // DeepSpeed stores one count, or a count for each group.
  const int64_t data_ranks = count.items.empty() ? count.integer : count.item(0).integer;
  const int64_t tensor_ranks = std::max<int64_t>(model.root()["mp_world_size"].integer, 1);
  expect(data_ranks >= 1 && std::max(data_ranks, tensor_ranks) < kMostDeepSpeedRanks,
         "it does not say how many ranks wrote it");
  data_ranks_ = static_cast<int>(data_ranks);
  tensor_ranks_ = static_cast<int>(tensor_ranks);
  step_ = model.root()["global_steps"].integer;
}

Path DeepSpeedFiles::model_states(int data_rank, int tensor_rank) const {
  return folder_ / (stage3_ ? zero_file_name(data_rank, tensor_rank, "model")
                            : formatted("mp_rank_{:02}_model_states.pt", tensor_rank));
}

Path DeepSpeedFiles::optimizer_states(int data_rank, int tensor_rank) const {
  return folder_ / ((bf16_ ? "bf16_" : "") + zero_file_name(data_rank, tensor_rank, "optim"));
}

void DeepSpeedFiles::expect(bool condition, std::string_view problem) const {
  if (!condition)
    throw InputError("{} is not a consistent ZeRO checkpoint: {}", folder_.string(), problem);
}

}  // namespace zerotrain
