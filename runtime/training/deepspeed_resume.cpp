#include "runtime/training/deepspeed_resume.h"

#include "checkpoint/pretrained/adapter.h"
#include "checkpoint/pretrained/weight_files.h"
#include "runtime/training/resume.h"

namespace zerotrain {
namespace {

constexpr const char* kOrigin = "deepspeed_checkpoint";

// The folder in which the run looks for DeepSpeed's and the Trainer's checkpoints.
std::optional<Path> foreign_folder_of(const RunOptions& options) {
  if (options.foreign) return options.foreign;
  return options.resume == "auto" ? std::optional(options.output) : std::nullopt;
}

[[noreturn]] void refuse_without_shards(const Path& folder) {
  const std::string cause =
      exists(folder / kTrainerOptimizer)
          ? "was saved without DeepSpeed, and zerotrain does not read its optimizer.pt"
          : "has no optimizer state, or no file `latest` that names it";
  const char* flag = exists(folder / kAdapterWeights) ? "--adapter"
                     : has_stored_tensors(folder)     ? "--model"
                                                      : nullptr;
  if (flag == nullptr)
    throw InputError("{} {}. Name a folder with DeepSpeed's *_optim_states.pt files",
                     folder.string(), cause);
  throw InputError("{0} {1}. To start a new run from its weights, give {2} {0} without --resume",
                   folder.string(), cause, flag);
}

DeepSpeedCheckpoint open_verified(const Path& folder, Job& job) {
  const std::optional<Path> shards = find_deepspeed_checkpoint(folder);
  if (!shards) refuse_without_shards(folder);
  const DeepSpeedFiles files(*shards);
  const DeepSpeedProgress progress = read_deepspeed_progress(files);
  return {*shards, progress,
          DeepSpeedTensors(files, progress.moment_keys, job.rank(), job.size(),
                           [&] { job.advance(); })};
}

// All ranks use rank 0's listing, in case a shared file system shows the others an older one.
std::vector<Path> agreed_candidates(const Path& root, Job& job) {
  Json names = Json::array();
  for (const Path& folder : list_foreign_checkpoints(root))
    names.push_back(folder == root ? "" : folder.filename().string());
  std::vector<Path> folders;
  for (const Json& name : Json::parse(job.exchange(names.dump()).front())) {
    const auto text = name.get<std::string>();
    folders.push_back(text.empty() ? root : root / text);
  }
  return folders;
}

Json origin_of(const Checkpoint& checkpoint) {
  const Json& settings = checkpoint.manifest().settings;
  return settings.contains(kOrigin) ? settings[kOrigin] : Json();
}

[[noreturn]] void refuse_other_run(const RunOptions& options, bool has_checkpoints) {
  throw InputError(
      "{} holds an earlier run that did not begin at {}. Choose another --output{}, or replace it "
      "with --overwrite",
      options.output.string(), options.foreign.value().string(),
      has_checkpoints ? ", continue it with --resume auto" : "");
}

}  // namespace

std::optional<DeepSpeedCheckpoint> choose_deepspeed_checkpoint(const RunConfig& given,
                                                               const RunOptions& options, Job& job,
                                                               Log& log) {
  const std::optional<Path> root = foreign_folder_of(options);
  if (!root) return std::nullopt;
  const std::vector<Path> candidates = agreed_candidates(*root, job);
  if (!candidates.empty() && !(given.model.given() && given.data.given())) {
    throw InputError(
        "{} is not zerotrain's, and records no model or data. Give the --model that its run "
        "started "
        "from, its --data, and its other settings",
        candidates.front().string());
  }
  std::vector<std::string> faults;
  for (const Path& folder : candidates) {
    std::optional<DeepSpeedCheckpoint> opened;
    std::string fault;
    try {
      opened = open_verified(folder, job);
    } catch (const InputError& error) {
      fault = error.what();
    }
    if (fault = first_report(fault, job); !fault.empty()) {
      faults.push_back(fault);
      continue;
    }
    for (const std::string& passed_over : faults)
      log.warning(formatted("{}; taking an earlier checkpoint", passed_over));
    return opened;
  }
  if (!faults.empty()) throw InputError("{}", faults.front());
  return std::nullopt;
}

void record_origin(Json& settings, const std::optional<Checkpoint>& checkpoint,
                   const DeepSpeedCheckpoint* deepspeed) {
  if (deepspeed != nullptr) settings[kOrigin] = canonical(deepspeed->folder).string();
  if (checkpoint && !origin_of(*checkpoint).is_null()) settings[kOrigin] = origin_of(*checkpoint);
}

void check_descends_from_foreign(const Checkpoint& newest, const RunOptions& options, Log& log) {
  const std::optional<Path> root = foreign_folder_of(options);
  if (!root) return;
  // Only a restart after a failure has a checkpoint under --overwrite, and that is the job's own.
  if (options.foreign && !options.overwrite &&
      !(as_typed(origin_of(newest)) + '/').starts_with((canonical(*root) / "").string()))
    refuse_other_run(options, /*has_checkpoints=*/true);
  const std::vector<Path> foreign = list_foreign_checkpoints(*root);
  if (!foreign.empty() && step_of_trainer_folder(foreign.front()) > newest.manifest().engine.step) {
    log.warning(
        formatted("{} is from a later step than {}. To go on from it, name it as --resume, "
                  "with another --output",
                  foreign.front().string(), newest.folder().string()));
  }
}

void check_folder_follows(const DeepSpeedCheckpoint& deepspeed, const RunOptions& options,
                          const OutputFolder& folder) {
  if (options.foreign && !options.overwrite && folder.holds_earlier_run() &&
      folder.first_logged_step() != deepspeed.progress.step + 1)
    refuse_other_run(options, /*has_checkpoints=*/false);
}

}  // namespace zerotrain
