#include "checkpoint/pretrained/locate_model.h"

#include "checkpoint/pretrained/weight_files.h"
#include "core/regex.h"
#include "hub/repository.h"

namespace zerotrain {
namespace {

bool has_all_weights(const Path& snapshot) {
  return std::ranges::any_of(kWeightsFormats, [&](const WeightsFormat& format) {
    return exists(snapshot / format.file) ||
           (exists(snapshot / format.index) &&
            std::ranges::all_of(files_in_index(snapshot / format.index),
                                [&](const std::string& file) { return exists(snapshot / file); }));
  });
}

void fetch_weights(CachedRepository& repository, const Path& snapshot, const std::string& name) {
  for (const WeightsFormat& format : kWeightsFormats) {
    if (repository.fetch(format.file)) return;
    if (!repository.fetch(format.index)) continue;
    for (const std::string& file : files_in_index(snapshot / format.index)) {
      if (!repository.fetch(file))
        throw InputError("the model {} lacks {}, which its index lists", name, file);
    }
    return;
  }
  throw InputError("the model {} has no weights as safetensors or .bin files", name);
}

}  // namespace

Path locate_model(const std::string& folder_or_name, const HubOptions& options, Log& log) {
  if (is_directory(Path(folder_or_name))) return folder_or_name;
  if (exists(Path(folder_or_name)) ||
      !is_ascii_match(folder_or_name, "([A-Za-z0-9][A-Za-z0-9_.-]*/)?[A-Za-z0-9][A-Za-z0-9_.-]*")) {
    throw InputError(
        "the model {} is not a folder. Give the folder that holds config.json, or a hub "
        "name such as HuggingFaceTB/SmolLM2-135M",
        folder_or_name);
  }

  CachedRepository repository(folder_or_name, options.revision, log);
  const std::optional<Path> known = repository.known_snapshot();
  const bool is_cached =
      known && exists(*known / kModelConfig) && (!options.weights || has_all_weights(*known));
  std::string obstacle;
  try {
    if (!options.cache_only && !hub_is_offline()) {
      const Path snapshot = repository.begin_download(/*patient=*/!is_cached);
      for (const std::string& file : companion_file_names()) repository.fetch(file);
      for_each_code_file(snapshot, [&](const std::string& file) { repository.fetch(file); });
      if (options.weights) fetch_weights(repository, snapshot, folder_or_name);
      repository.finish_download();
      return snapshot;
    }
  } catch (const NetworkError& error) {
    obstacle = formatted("the download failed: {}", error.what());
  } catch (const HubRefusal& error) {
    obstacle = error.what();
  }
  if (is_cached) {
    if (!obstacle.empty())
      log.note(formatted("using the cached {}, since {}", folder_or_name, obstacle));
    return *known;
  }
  throw InputError(
      "{} is not a folder and is not in the Hugging Face cache, and {}", folder_or_name,
      obstacle.empty() ? "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download" : obstacle);
}

}  // namespace zerotrain
