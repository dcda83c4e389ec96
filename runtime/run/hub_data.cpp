#include "runtime/run/hub_data.h"

#include "checkpoint/formats/safetensors.h"
#include "hub/repository.h"

namespace zerotrain {

std::vector<Path> fetch_dataset(const std::string& given, Use use, Log& log) {
  const std::vector<std::string> parts = split(given, ':');
  const auto files_in = [&](const Path& snapshot) {
    const Json listing = read_json_object(CachedRepository::listing_of(snapshot));
    std::vector<Path> paths;
    for (const std::string& file :
         files_of_dataset(parts[0], listing.at("files"), listing.at("card"),
                          {parts.begin() + 1, parts.end()}, use)) {
      if (!is_inside_folder(file))
        throw InputError("{} lists {}, which is outside its folder", parts[0], excerpt(file));
      paths.push_back(snapshot / file);
    }
    return paths;
  };

  CachedRepository repository(parts[0], "", log, RepositoryKind::kDataset);
  const std::optional<Path> known = repository.known_snapshot();
  const bool is_listed = known && exists(CachedRepository::listing_of(*known));
  std::string obstacle = "HF_HUB_OFFLINE forbids a download";
  try {
    if (!hub_is_offline()) {
      const Path snapshot = repository.begin_dataset_download(/*patient=*/!is_listed);
      std::vector<Path> files = files_in(snapshot);
      for (const Path& file : files) {
        if (!repository.fetch(file.lexically_relative(snapshot)))
          throw HubRefusal("it lacks {}, which it lists", file.filename().string());
      }
      repository.finish_download();
      return files;
    }
  } catch (const NetworkError& error) {
    obstacle = formatted("the download failed: {}", error.what());
  } catch (const HubRefusal& error) {
    obstacle = error.what();
  }
  if (is_listed &&
      std::ranges::all_of(files_in(*known), [](const Path& file) { return exists(file); })) {
    log.note(formatted("using the cached {}, since {}", given, obstacle));
    return files_in(*known);
  }
  throw InputError("{} is no file or folder and is not in the Hugging Face cache, and {}", given,
                   obstacle);
}

}  // namespace zerotrain
