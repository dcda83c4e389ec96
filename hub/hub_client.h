// Asks a Hugging Face hub for one repository's files, and retries as huggingface_hub does.
#pragma once

#include "core/json.h"
#include "hub/http.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// Whether `name` is safe as a file name. Commits and etags come from the server and become file
// names.
bool is_plain_name(const std::string& name);

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // the hash of its contents
  int64_t size = 0;  // 0 if it is not known
};

enum class RepositoryKind : uint8_t { kModel, kDataset };

// Every call throws HubRefusal, or NetworkError once its retries are used up.
class HubClient {
 public:
  HubClient(const std::string& name, RepositoryKind kind, Log& log);

  // Returns the commit that `revision` names. It retries only if `patient` is set.
  std::string commit_of(const std::string& revision, bool patient);

  // For a dataset, `description_of` returns the hub's description, with the commit as "sha", and
  // `files_at` lists all its files.
  Json description_of(const std::string& revision, bool patient);
  std::vector<std::string> files_at(const std::string& commit);

  struct Answer {
    std::optional<RemoteFile> file;
    bool surely_absent = false;  // the hub itself said so; a proxy's 404 does not count
  };
  Answer look_up(const std::string& commit, const std::string& name);

  // Resumes the download from what `partial` holds, until its contents have the file's hash.
  void download(const RemoteFile& file, const File& partial);

 private:
  HttpRequest request(const std::string& revision, const std::string& file) const;
  // Returns the API's answer, and the URL of the next page if there is one.
  std::pair<Json, std::string> ask_api(const std::string& url, bool patient);
  HttpResponse checked(HttpResponse response, const std::string& revision, const std::string& file);
  // Repeats `attempt` while it throws NetworkError. The count of retries starts again whenever
  // `headway` grows.
  void retrying(
      int retries, const std::function<void()>& attempt,
      const std::function<int64_t()>& headway = [] { return 0; });
  bool has_hash_of(const RemoteFile& file, const File& contents);

  std::string place_;  // the repository's path in the hub's URLs
  const char* kind_;   // "model" or "dataset", for messages
  Log& log_;
  std::string endpoint_;
  int64_t seconds_asked_for_ = 0;  // the wait that the last response asked for
};

}  // namespace zerotrain
