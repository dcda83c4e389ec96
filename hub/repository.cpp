#include "hub/repository.h"

#include <unistd.h>

#include <random>

#include "core/json.h"
#include "core/regex.h"

namespace zerotrain {
namespace {

// Creates the folder if it is missing.
bool can_write_in(const Path& folder) {
  std::error_code ignored;
  create_directories(folder, ignored);
  return ::access(folder.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

CachedRepository::CachedRepository(const std::string& name, const std::string& revision, Log& log,
                                   RepositoryKind kind)
    : revision_(revision.empty() ? "main" : revision),
      client_(name, kind, log),
      cache_(hub_cache()),
      folder_name_((kind == RepositoryKind::kDataset ? "datasets--" : "models--") +
                   join(split(name, '/'), "--")) {
  if (!is_ascii_match(revision_, R"(\w[\w.+-]*(/\w[\w.+-]*)*)"))
    throw InputError("the revision is {}; give a branch, a tag or a commit", excerpt(revision_));
}

std::optional<std::string> CachedRepository::known_commit() const {
  if (is_ascii_match(revision_, "[0-9a-f]{40}")) return revision_;
  const Path reference = root() / "refs" / revision_;
  if (!is_regular_file(reference)) return std::nullopt;
  const std::string text = read_text_file(reference);
  return text.substr(0, text.find_first_of(" \r\n"));
}

std::optional<Path> CachedRepository::known_snapshot() const {
  const std::optional<std::string> commit = known_commit();
  return commit ? std::optional(root() / "snapshots" / *commit) : std::nullopt;
}

Path CachedRepository::begin_download(bool patient) {
  commit_ = client_.commit_of(revision_, patient);
  return snapshot();
}

Path CachedRepository::listing_of(const Path& snapshot) {
  return snapshot.parent_path().parent_path() / ".zerotrain" / (snapshot.filename() += ".json");
}

Path CachedRepository::begin_dataset_download(bool patient) {
  if (datasets_are_offline()) throw HubRefusal("HF_DATASETS_OFFLINE forbids a download");
  const Json description = client_.description_of(revision_, patient);
  commit_ = as_typed(description["sha"]);
  if (!exists(listing_of(snapshot()))) {
    const Json listing = {{"card", description.value("cardData", Json())},
                          {"files", client_.files_at(commit_)}};
    put_file(listing_of(snapshot()), listing.dump());
  }
  return snapshot();
}

void CachedRepository::check_can_write(const Path& folder) const {
  if (can_write_in(folder)) return;
  throw HubRefusal("the cache {} cannot be written to. Set HF_HUB_CACHE to a folder that can",
                   cache_.string());
}

void CachedRepository::put_file(const Path& path, const std::string& contents) const {
  const Path partial = root() / formatted("{:x}.zerotrain-partial", std::random_device()());
  for (const Path& folder : {root(), path.parent_path()}) check_can_write(folder);
  write_file(partial, contents);
  publish(partial, path);
}

bool CachedRepository::fetch(const std::string& name) {
  const Path link = snapshot() / name;
  const Path known_absent = root() / ".no_exist" / commit_ / name;
  if (exists(link) || exists(known_absent)) return exists(link);

  const auto [file, surely_absent] = client_.look_up(commit_, name);
  if (surely_absent && can_write_in(known_absent.parent_path())) File::create(known_absent);
  if (!file) return false;

  const Path blob = root() / "blobs" / file->etag;
  const Path locks = cache_ / ".locks" / folder_name_;
  for (const Path& folder : {blob.parent_path(), link.parent_path(), locks})
    check_can_write(folder);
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

void CachedRepository::finish_download() const {
  if (known_commit() != commit_) put_file(root() / "refs" / revision_, commit_);
}

}  // namespace zerotrain
