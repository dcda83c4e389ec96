#include "runtime/setup/hub_data.h"

#include "checkpoint/formats/safetensors.h"
#include "hub/repository.h"

namespace zerotrain {

std::vector<Path> fetch_dataset(const std::string& given, Use use, DatasetCommits& commits,
                                Log& log) {
  const std::vector<std::string> parts = split(given, ':');
  const auto files_in = [&](const Path& snapshot, Log& told) {
    const Json listing = read_json_object(CachedRepository::listing_of(snapshot));
    const DatasetListing dataset{parts[0], listing.at("files"), listing.at("card")};
    std::vector<Path> paths;
    for (const std::string& file :
         files_of_dataset(dataset, {parts.begin() + 1, parts.end()}, use, told)) {
      if (!is_inside_folder(file))
        throw InputError("{} lists {}, which is outside its folder", parts[0], excerpt(file));
      paths.push_back(snapshot / file);
    }
    return paths;
  };

  const std::string pinned = commits.contains(parts[0]) ? commits.at(parts[0]) : "";
  CachedRepository repository(parts[0], pinned, log, RepositoryKind::kDataset);
  const std::optional<Path> known = repository.known_snapshot();
  const bool is_listed = known && exists(CachedRepository::listing_of(*known));
  std::string obstacle = "HF_HUB_OFFLINE forbids a download";
  try {
    if (!hub_is_offline()) {
      const Path snapshot = repository.begin_dataset_download(/*patient=*/!is_listed);
      std::vector<Path> files = files_in(snapshot, log);
      for (const Path& file : files) {
        if (!repository.fetch(file.lexically_relative(snapshot)))
          throw HubRefusal("it lacks {}, which it lists", file.filename().string());
      }
      repository.finish_download();
      commits[parts[0]] = snapshot.filename();
      return files;
    }
  } catch (const NetworkError& error) {
    obstacle = formatted("the download failed: {}", error.what());
  } catch (const HubRefusal& error) {
    obstacle = error.what();
  }
  Log silent;
  if (is_listed && std::ranges::all_of(files_in(*known, silent),
                                       [](const Path& file) { return exists(file); })) {
    log.note(formatted("using the cached {}, since {}", given, obstacle));
    commits[parts[0]] = known->filename();
    return files_in(*known, log);
  }
  if (!pinned.empty()) {
    throw InputError(
        "this run reads {} at the commit {}, which is not in the Hugging Face cache, and {}. On a "
        "resume, --restart-data or --continue-data takes the newest commit",
        given, pinned, obstacle);
  }
  throw InputError("{} is no file or folder and is not in the Hugging Face cache, and {}", given,
                   obstacle);
}

}  // namespace zerotrain
