// Asking a Hugging Face hub for one repository's files, as patiently as huggingface_hub does.
#pragma once

#include "core/json.h"
#include "hub/http.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// Commits and etags come from the server and become file names.
bool is_plain_name(const std::string& name);

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // the hash of its contents
  int64_t size = 0;  // 0 if it is not known
};

enum class RepositoryKind : uint8_t { kModel, kDataset };

// Its calls throw HubRefusal, or NetworkError once they have tried often enough.
class HubClient {
 public:
  HubClient(const std::string& name, RepositoryKind kind, Log& log);

  // Unless it is `patient`, it asks once.
  std::string commit_of(const std::string& revision, bool patient);

  // Of a dataset: what the hub says of it, with its commit as "sha"; and all its files.
  Json description_of(const std::string& revision, bool patient);
  std::vector<std::string> files_at(const std::string& commit);

  struct Answer {
    std::optional<RemoteFile> file;
    bool surely_absent = false;  // a proxy's 404 is not sure
  };
  Answer look_up(const std::string& commit, const std::string& name);

  // Goes on from what `partial` holds, until that has the file's hash.
  void download(const RemoteFile& file, const File& partial);

 private:
  HttpRequest request(const std::string& revision, const std::string& file) const;
  // Also gives the address of the next page, if there is one.
  std::pair<Json, std::string> ask_api(const std::string& url, bool patient);
  HttpResponse checked(HttpResponse response, const std::string& revision, const std::string& file);
  // Repeats `attempt` while it throws NetworkError. The count starts again whenever `headway`
  // grows.
  void retrying(
      int retries, const std::function<void()>& attempt,
      const std::function<int64_t()>& headway = [] { return 0; });
  bool has_hash_of(const RemoteFile& file, const File& contents);

  std::string place_;  // in the hub's addresses
  const char* kind_;   // for messages
  Log& log_;
  std::string endpoint_;
  int64_t seconds_asked_for_ = 0;  // by the last answer
};

}  // namespace zerotrain
