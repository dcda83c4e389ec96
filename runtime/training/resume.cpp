#include "runtime/training/resume.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/pretrained/adapter.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "core/json.h"
#include "runtime/config/inheritance.h"

namespace zerotrain {
namespace {

// Returns the damage that the lowest rank found in the checkpoint; empty if no rank found any.
std::string find_damage(const Path& folder, Job& job,
                        std::optional<StateKind> only = std::nullopt) {
  std::string found;
  try {
    Checkpoint(folder).verify(only, job.rank(), job.size(), [&] { job.advance(); });
  } catch (const DamagedCheckpoint& damage) {
    found = damage.what();
  }
  return first_report(found, job);
}

std::optional<std::string> first_difference(const std::vector<ExportedTensor>& saved,
                                            const std::vector<ExportedTensor>& current) {
  const auto [there, here] =
      std::ranges::mismatch(saved, current, [](const auto& a, const auto& b) {
        return a.name == b.name && a.shape == b.shape && a.frozen == b.frozen;
      });
  if (there == saved.end() && here == current.end()) return std::nullopt;
  const auto show = [](auto tensor, auto end) {
    return tensor == end ? "no more tensors"
                         : formatted("{}{} {}", tensor->frozen ? "the frozen " : "", tensor->name,
                                     describe(tensor->shape));
  };
  return formatted("it has {} where this one has {}", show(there, saved.end()),
                   show(here, current.end()));
}

}  // namespace

std::optional<std::string> first_difference_of_configs(const Json& saved, const Json& current) {
  const std::set<std::string> bookkeeping = {
      "_name_or_path",           "dtype",        "torch_dtype", "transformers_version", "use_cache",
      "base_model_name_or_path", "lora_dropout", "revision"};
  for (const auto& [key, value] : saved.items()) {
    if (!bookkeeping.contains(key) && current.contains(key) && current[key] != value) {
      return formatted("{} is {} there and {} here", key, excerpt(value), excerpt(current[key]));
    }
  }
  return std::nullopt;
}

std::string first_report(const std::string& own, Job& job) {
  for (const std::string& report : job.exchange(own)) {
    if (!report.empty()) return report;
  }
  return "";
}

Checkpoint verified_checkpoint(const Path& path, Job& job, std::optional<StateKind> only) {
  const Path folder = find_checkpoint(path);
  if (const std::string damage = find_damage(folder, job, only); !damage.empty()) {
    throw InputError("{}. Resume from an earlier checkpoint, or use --resume auto", damage);
  }
  return Checkpoint(folder);
}

std::optional<Checkpoint> choose_checkpoint(const std::string& wanted, const Path& checkpoints,
                                            Job& job, Log& log) {
  if (wanted != "auto") return verified_checkpoint(wanted, job);
  // All ranks use rank 0's listing, in case a shared file system shows the others an older one.
  Json listing = Json::array();
  for (const auto& [step, folder] : list_checkpoints(checkpoints)) listing.push_back(step);
  listing = Json::parse(job.exchange(listing.dump()).front());
  for (auto step = listing.rbegin(); step != listing.rend(); ++step) {
    const Path folder = checkpoint_path(checkpoints, *step);
    const std::string damage = find_damage(folder, job);
    if (damage.empty()) return Checkpoint(folder);
    if (step + 1 == listing.rend()) {
      throw InputError("{}. No intact checkpoint is left; move {} away to start afresh", damage,
                       checkpoints.string());
    }
    log.warning(formatted("{}; trying the checkpoint before it", damage));
  }
  return std::nullopt;
}

RunConfig resumed_config(RunConfig config, const Checkpoint& checkpoint, Log& log) {
  const Manifest& saved = checkpoint.manifest();
  if (!saved.settings.is_null() && saved.data.grouping) {
    inherit_settings(config, saved.settings, *saved.data.grouping, log);
  } else {
    log.note(
        "the checkpoint records no settings, so this command must give every setting that its run "
        "had");
  }
  const ObjectiveTraits& objective = traits_of(*config.objective);
  const bool has_kl_term =
      objective.takes_rewards && config.beta.value_or(0) > 0 && !saved.needs_base();
  if ((objective.takes_reference || has_kl_term) && saved.data.reference.empty() &&
      !config.reference.given()) {
    config.reference.set(canonical(checkpoint.folder()));
    log.note(
        formatted("the reference is the model that this run starts from, {}", *config.reference));
  }
  return config;
}

void check_same_model(const Checkpoint& checkpoint, const ModelDescription& description,
                      const StoredModel& model) {
  const auto difference_in = [&](const char* name) -> std::optional<std::string> {
    if (!description.files.contains(name) || !exists(checkpoint.model_folder() / name))
      return std::nullopt;
    return first_difference_of_configs(read_json_object(checkpoint.model_folder() / name),
                                       parse_json(description.files.at(name), {name}));
  };
  std::optional<std::string> difference = difference_in("config.json");
  if (difference) {
    throw InputError(
        "{} is of another model: {}. Give the --model, and any --modules-to-save or --add-tokens, "
        "that it was trained with",
        checkpoint.folder().string(), *difference);
  }
  difference = first_difference(checkpoint.manifest().tensors, description.tensors);
  if (!difference) difference = difference_in(kAdapterConfig);
  if (difference) {
    throw InputError(
        "{} is of another model, or trains other parts of it: {}. Give the --model, --freeze and "
        "LoRA flags that it was trained with",
        checkpoint.folder().string(), *difference);
  }
  if (checkpoint.manifest().needs_base())
    checkpoint.check_base(model.base_fingerprint, model.base.name);
}

void adopt_base_of(const Checkpoint& checkpoint, StoredModel& model) {
  const Manifest& saved = checkpoint.manifest();
  if (model.base_fingerprint == saved.base_fingerprint) return;
  const auto is_untouched = [&](const ExportedTensor& tensor) {
    return std::ranges::any_of(model.weights.value().tensors, [&](const ExportedTensor& own) {
      return own.name == tensor.name && own.frozen;
    });
  };
  if (model.trained_from != saved.base_fingerprint ||
      !std::ranges::all_of(saved.tensors, [&](const auto& tensor) {
        return !tensor.frozen || is_untouched(tensor);
      })) {
    throw InputError(
        "{0} was trained from another model than {1}: {2}. Give that, or the checkpoint itself, as "
        "--model; or start a new run in another --output",
        checkpoint.folder().string(), model.base.name,
        saved.base_fingerprint.empty() ? "random weights, with --from-scratch" : saved.base_model);
  }
  model.base_fingerprint = saved.base_fingerprint;
  model.base = {saved.base_model, saved.base_revision};
}

void check_same_optimizer(const Checkpoint& checkpoint, const OptimizerOptions& optimizer) {
  const std::string& saved = checkpoint.manifest().engine.optimizer;
  if (saved == optimizer.name()) return;
  throw InputError(
      "{0} has the state of {1}, and this run uses {2}. Go back to {1}, or start a new run with "
      "--model {0}",
      checkpoint.folder().string(), saved, optimizer.name());
}

bool has_other_samples(const Checkpoint& checkpoint, const DataProgress& current) {
  const DataProgress& saved = checkpoint.manifest().data;
  return saved.fingerprint != current.fingerprint || saved.shuffled != current.shuffled ||
         (saved.shuffled && saved.seed != current.seed);
}

DataPosition resumed_position(const Checkpoint& checkpoint, const DataProgress& current,
                              ChangedData changed_data, Log& log) {
  const DataProgress& saved = checkpoint.manifest().data;
  if (!has_other_samples(checkpoint, current)) return saved.position;
  std::string change;
  const bool other_samples = saved.fingerprint != current.fingerprint;
  const bool other_rules = other_samples && saved.rules != current.rules;
  if (other_samples) {
    change = formatted("{}: {} then, {} now",
                       other_rules ? "the way that zerotrain makes samples has changed (see "
                                     "CHANGELOG.md), unless the data has"
                                   : "the data has changed (or a flag such as --seq-len has)",
                       counted(saved.samples, "sample"), current.samples);
  } else if (saved.shuffled != current.shuffled) {
    change = "the data's order has changed with --no-shuffle";
  } else {
    change = formatted("the data's order has changed with the seed, from {} to {}", saved.seed,
                       current.seed);
  }
  const double fraction = static_cast<double>(saved.position.sample) /
                          static_cast<double>(std::max<int64_t>(saved.samples, 1));
  const std::string place =
      formatted("{:.0f}% of the way through epoch {}", 100 * fraction, saved.position.epoch + 1);
  if (changed_data == ChangedData::kRefuse) {
    throw InputError(
        "since {} was saved, {}. {} --restart-data to go on from the beginning of this data, or "
        "--continue-data to go on from the same fraction of it, {}",
        checkpoint.folder().string(), change, other_rules ? "Add" : "Undo that, or add", place);
  }
  const bool restarts = changed_data == ChangedData::kRestart;
  log.note(formatted("{}; going on from {}", change, restarts ? "its beginning" : place));
  if (restarts) return {};
  const int64_t sample = std::llround(fraction * static_cast<double>(current.samples));
  return {saved.position.epoch, std::min(sample, current.samples - 1)};
}

}  // namespace zerotrain
