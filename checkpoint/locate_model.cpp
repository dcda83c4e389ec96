#include "checkpoint/locate_model.h"

#include <random>

#include "checkpoint/pretrained.h"
#include "core/regex.h"
#include "hub/hub_client.h"

namespace zerotrain {
namespace {

bool hub_is_offline() {
  const std::string value = lowercase(environment("HF_HUB_OFFLINE").value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

bool is_commit(const std::string& revision) { return is_ascii_match(revision, "[0-9a-f]{40}"); }

bool has_all_weights(const Path& snapshot) {
  return std::ranges::any_of(kWeightsFormats, [&](const WeightsFormat& format) {
    return exists(snapshot / format.file) ||
           (exists(snapshot / format.index) &&
            std::ranges::all_of(files_in_index(snapshot / format.index),
                                [&](const std::string& file) { return exists(snapshot / file); }));
  });
}

// models--org--name/ holds blobs/<etag>, snapshots/<commit>/<file> (links to blobs) and
// refs/<revision>.
class CachedRepository {
 public:
  CachedRepository(const std::string& name, const HubOptions& options, Log& log)
      : name_(name),
        revision_(options.revision.empty() ? "main" : options.revision),
        weights_(options.weights),
        client_(name, log),
        cache_(environment("HF_HUB_CACHE").value_or(hub_home() / "hub")),
        folder_name_("models--" + join(split(name, '/'), "--")) {}

  // The revision as it was fetched last, if it has what is needed.
  std::optional<Path> cached() const {
    const std::optional<std::string> commit = known_commit();
    if (!commit) return std::nullopt;
    const Path snapshot = root() / "snapshots" / *commit;
    return exists(snapshot / "config.json") && (!weights_ || has_all_weights(snapshot))
               ? std::optional(snapshot)
               : std::nullopt;
  }

  Path download() {
    commit_ = client_.commit_of(revision_, /*patient=*/!cached());
    for (const std::string& file : companion_file_names()) fetch(file);
    if (weights_) fetch_weights();
    if (known_commit() != commit_) {
      const Path reference = root() / "refs" / revision_;
      const Path partial = root() / formatted("{:x}.zerotrain-partial", std::random_device()());
      create_directories(reference.parent_path());
      write_file(partial, commit_);
      publish(partial, reference);
    }
    return snapshot();
  }

 private:
  Path root() const { return cache_ / folder_name_; }
  Path snapshot() const { return root() / "snapshots" / commit_; }

  std::optional<std::string> known_commit() const {
    if (is_commit(revision_)) return revision_;
    const Path reference = root() / "refs" / revision_;
    if (!is_regular_file(reference)) return std::nullopt;
    const std::string text = read_text_file(reference);
    return text.substr(0, text.find_first_of(" \r\n"));
  }

  void fetch_weights() {
    for (const WeightsFormat& format : kWeightsFormats) {
      if (fetch(format.file)) return;
      if (!fetch(format.index)) continue;
      for (const std::string& file : files_in_index(snapshot() / format.index)) {
        if (!fetch(file))
          throw InputError("the model {} lacks {}, which its index lists", name_, file);
      }
      return;
    }
    throw InputError("the model {} has no weights as safetensors or .bin files", name_);
  }

  // Returns whether the repository has the file.
  bool fetch(const std::string& name) {
    const Path link = snapshot() / name;
    const Path known_absent = root() / ".no_exist" / commit_ / name;
    if (exists(link) || exists(known_absent)) return exists(link);

    const auto [file, surely_absent] = client_.look_up(commit_, name);
    if (surely_absent) {
      create_directories(known_absent.parent_path());
      File::create(known_absent);
    }
    if (!file) return false;

    const Path blob = root() / "blobs" / file->etag;
    const Path locks = cache_ / ".locks" / folder_name_;
    for (const Path& folder : {blob.parent_path(), link.parent_path(), locks})
      create_directories(folder);
    const File lock = File::open_for_writing(locks / (file->etag + ".lock"));
    lock.lock();
    if (!exists(blob)) {
      const File partial = File::open_for_writing(Path(blob) += ".incomplete");
      client_.download(*file, partial);
      partial.sync();
      publish(partial.path(), blob);
    }
    if (!exists(link)) {
      remove(link);  // it may dangle
      create_symlink(blob.lexically_relative(link.parent_path()), link);
    }
    return true;
  }

  std::string name_;
  std::string revision_;
  bool weights_;
  HubClient client_;
  Path cache_;
  std::string folder_name_;
  std::string commit_;
};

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
  if (!options.revision.empty() &&
      !is_ascii_match(options.revision, R"(\w[\w.+-]*(/\w[\w.+-]*)*)")) {
    throw InputError("the revision is {}; give a branch, a tag or a commit",
                     excerpt(options.revision));
  }

  CachedRepository repository(folder_or_name, options, log);
  std::string obstacle;
  try {
    if (!options.cache_only && !hub_is_offline()) return repository.download();
  } catch (const NetworkError& error) {
    obstacle = formatted("the download failed: {}", error.what());
  } catch (const HubRefusal& error) {
    obstacle = error.what();
  }
  if (const std::optional<Path> snapshot = repository.cached()) {
    if (!obstacle.empty())
      log.note(formatted("using the cached {}, since {}", folder_or_name, obstacle));
    return *snapshot;
  }
  throw InputError("{} is not a folder and is not in the Hugging Face cache, and {}",
                   folder_or_name,
                   obstacle.empty() ? "HF_HUB_OFFLINE forbids a download" : obstacle);
}

}  // namespace zerotrain
