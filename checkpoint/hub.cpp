#include "checkpoint/hub.h"

#include "checkpoint/http.h"
#include "checkpoint/pretrained.h"
#include "core/regex.h"

namespace zerotrain {
namespace {

constexpr int kDownloadAttempts = 4;

std::string trimmed(const std::string& text, const char* unwanted = " \r\n") {
  const size_t first = text.find_first_not_of(unwanted);
  return first == std::string::npos
             ? ""
             : text.substr(first, text.find_last_not_of(unwanted) + 1 - first);
}

Path hub_home() {
  if (const auto home = environment("HF_HOME")) return *home;
  return user_cache_folder() / "huggingface";
}

std::optional<std::string> hub_token() {
  if (auto token = environment("HF_TOKEN")) return token;
  const Path saved = environment("HF_TOKEN_PATH").value_or(hub_home() / "token");
  return exists(saved) ? std::optional(trimmed(read_text_file(saved))) : std::nullopt;
}

bool hub_is_offline() {
  const std::string value = lowercase(environment("HF_HUB_OFFLINE").value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

// Commits and etags come from the server and become file names.
bool is_plain_name(const std::string& name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-';
  });
}

// models--org--name/ holds blobs/<etag>, snapshots/<commit>/<file> (links to blobs) and refs/main.
class CachedRepository {
 public:
  CachedRepository(std::string name, Log& log)
      : name_(std::move(name)),
        log_(log),
        endpoint_(trimmed(environment("HF_ENDPOINT").value_or("https://huggingface.co"), "/ ")),
        cache_(environment("HF_HUB_CACHE").value_or(hub_home() / "hub")),
        folder_name_("models--" + name_) {
    if (const size_t slash = folder_name_.find('/'); slash != std::string::npos)
      folder_name_.replace(slash, 1, "--");
  }

  // The snapshot that was fetched last, if it has what is needed.
  std::optional<Path> cached(bool weights) const {
    if (!exists(root() / "refs/main")) return std::nullopt;
    const Path snapshot = root() / "snapshots" / trimmed(read_text_file(root() / "refs/main"));
    return exists(snapshot / "config.json") && (!weights || has_stored_tensors(snapshot))
               ? std::optional(snapshot)
               : std::nullopt;
  }

  Path download(bool weights) {
    HttpResponse latest = http_head(request("main", "config.json"));
    if (!is_found(latest)) {
      throw InputError(
          "{} is not a folder, and {} has no such model (HTTP {}). Check the name; a private "
          "or gated model also needs HF_TOKEN",
          name_, endpoint_, latest.status);
    }
    commit_ = latest.headers["x-repo-commit"];
    if (!is_plain_name(commit_))
      throw NetworkError("{} does not answer as a Hugging Face hub", endpoint_);

    for (const std::string& file : companion_file_names()) fetch(file);
    if (weights) fetch_weights();
    if (cached(false) != snapshot()) {
      create_directories(root() / "refs");
      write_file(root() / "refs/main.partial", commit_);
      publish(root() / "refs/main.partial", root() / "refs/main");
    }
    return snapshot();
  }

 private:
  Path root() const { return cache_ / folder_name_; }
  Path snapshot() const { return root() / "snapshots" / commit_; }

  HttpRequest request(const std::string& revision, const std::string& file) const {
    return {formatted("{}/{}/resolve/{}/{}", endpoint_, name_, revision, file), hub_token()};
  }

  bool is_found(const HttpResponse& response) const {
    if (response.status == 429 || response.status >= 500)
      throw NetworkError("{} answered HTTP {}", endpoint_, response.status);
    return response.status == 200;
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
  bool fetch(const std::string& file) {
    const Path link = snapshot() / file;
    const Path known_absent = root() / ".no_exist" / commit_ / file;
    if (exists(link) || exists(known_absent)) return exists(link);

    HttpResponse head = http_head(request(commit_, file));
    if (!is_found(head)) {
      if (head.status != 404) return false;
      create_directories(known_absent.parent_path());
      File::create(known_absent);
      return false;
    }
    // A large file is redirected to storage, and the hub's own answer describes it.
    const auto header = [&](const std::string& linked, const std::string& plain) {
      return head.headers[head.headers.contains(linked) ? linked : plain];
    };
    std::string etag = header("x-linked-etag", "etag");
    etag = trimmed(etag.starts_with("W/") ? etag.substr(2) : etag, "\"");
    if (!is_plain_name(etag)) throw NetworkError("{} sent no usable ETag for {}", endpoint_, file);

    const Path blob = root() / "blobs" / etag;
    const Path locks = cache_ / ".locks" / folder_name_;
    for (const Path& folder : {blob.parent_path(), link.parent_path(), locks})
      create_directories(folder);
    const File lock = File::open_for_writing(locks / (etag + ".lock"));
    lock.lock();
    if (!exists(blob))
      download_blob(file, blob,
                    std::strtoll(header("x-linked-size", "content-length").c_str(), nullptr, 10));
    if (!exists(link)) {
      remove(link);  // it may dangle
      create_symlink(blob.lexically_relative(link.parent_path()), link);
    }
    return true;
  }

  // Goes on from what an earlier attempt, or an earlier run, left. A `size` of 0 is unknown.
  void download_blob(const std::string& file, const Path& blob, int64_t size) {
    const File partial = File::open_for_writing(Path(blob) += ".incomplete");
    if (partial.size() >= size) partial.resize(0);
    for (int attempt = 1;; ++attempt) {
      const int64_t start = partial.size();
      int64_t done = start;
      try {
        http_get(request(commit_, file), start, [&](std::string_view bytes) {
          partial.write_at(done, bytes.data(), std::ssize(bytes));
          done += std::ssize(bytes);
          log_.progress("downloading " + file, done, size);
        });
        if (size > 0 && done != size)
          throw NetworkError("{} has {} bytes, not {}", file, done, size);
        break;
      } catch (const NetworkError&) {
        if (attempt == kDownloadAttempts) throw;
        if (done == start && attempt == kDownloadAttempts - 1)
          partial.resize(0);  // the server may not resume
      }
    }
    partial.sync();
    publish(partial.path(), blob);
  }

  std::string name_;
  Log& log_;
  std::string endpoint_;
  Path cache_;
  std::string folder_name_;
  std::string commit_;
};

}  // namespace

Path locate_model(const std::string& folder_or_name, const HubOptions& options, Log& log) {
  if (is_directory(Path(folder_or_name))) return folder_or_name;
  const Regex hub_name(R"(([A-Za-z0-9][A-Za-z0-9_.-]*/)?[A-Za-z0-9][A-Za-z0-9_.-]*\z)", "hub name");
  const bool ascii =
      std::ranges::all_of(folder_or_name, [](char byte) { return (byte & 0x80) == 0; });
  if (exists(Path(folder_or_name)) || !ascii || !hub_name.matches_start_of(folder_or_name)) {
    throw InputError(
        "the model {} is not a folder. Give the folder that holds config.json, or a hub "
        "name such as HuggingFaceTB/SmolLM2-135M",
        folder_or_name);
  }

  CachedRepository repository(folder_or_name, log);
  std::string obstacle = "HF_HUB_OFFLINE forbids a download";
  if (!options.cache_only && !hub_is_offline()) {
    try {
      return repository.download(options.weights);
    } catch (const NetworkError& error) {
      obstacle = formatted("the download failed: {}", error.what());
      if (repository.cached(options.weights))
        log.note(formatted("using the cached {}, since {}", folder_or_name, obstacle));
    }
  }
  if (std::optional<Path> snapshot = repository.cached(options.weights)) return *snapshot;
  throw InputError("{} is not a folder and is not in the Hugging Face cache, and {}",
                   folder_or_name, obstacle);
}

}  // namespace zerotrain
