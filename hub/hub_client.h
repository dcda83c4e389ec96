// Asking a Hugging Face hub for one model's files, as patiently as huggingface_hub does.
#pragma once

#include "hub/http.h"
#include "zerotrain/observer.h"

namespace zerotrain {

Path hub_home();

// Commits and etags come from the server and become file names.
bool is_plain_name(const std::string& name);

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // the hash of its contents
  int64_t size = 0;  // 0 if it is not known
};

// Its calls throw HubRefusal, or NetworkError once they have tried often enough.
class HubClient {
 public:
  HubClient(std::string model, Log& log);

  // Unless it is `patient`, it asks once.
  std::string commit_of(const std::string& revision, bool patient);

  struct Answer {
    std::optional<RemoteFile> file;
    bool surely_absent = false;  // a proxy's 404 is not sure
  };
  Answer look_up(const std::string& commit, const std::string& name);

  // Goes on from what `partial` holds, until that has the file's hash.
  void download(const RemoteFile& file, const File& partial);

 private:
  HttpRequest request(const std::string& revision, const std::string& file) const;
  HttpResponse checked(HttpResponse response, const std::string& revision, const std::string& file);
  // Repeats `attempt` while it throws NetworkError. The count starts again whenever `headway`
  // grows.
  void retrying(
      int retries, const std::function<void()>& attempt,
      const std::function<int64_t()>& headway = [] { return 0; });
  bool has_hash_of(const RemoteFile& file, const File& contents);

  std::string model_;
  Log& log_;
  std::string endpoint_;
  int64_t seconds_asked_for_ = 0;  // by the last answer
};

}  // namespace zerotrain
