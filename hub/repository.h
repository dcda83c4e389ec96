// One repository of a hub, in the standard Hugging Face cache and in its layout, so that
// transformers and zerotrain share their downloads.
#pragma once

#include "hub/hub_client.h"
#include "hub/settings.h"

namespace zerotrain {

// models--org--name/ or datasets--org--name/ holds blobs/<etag>, snapshots/<commit>/<file> (links
// to blobs) and refs/<revision>. A cache that cannot be written to is a HubRefusal, as soon as it
// lacks something.
class CachedRepository {
 public:
  // `revision` is a branch, a tag or a commit; main, if it is empty.
  CachedRepository(const std::string& name, const std::string& revision, Log& log,
                   RepositoryKind kind = RepositoryKind::kModel);

  // The folder of the revision as it was fetched last. It may lack files.
  std::optional<Path> known_snapshot() const;

  // Asks the hub what the revision is now, and returns the folder that `fetch` fills.
  Path begin_download(bool patient);
  // The same for a dataset. It also notes the "card" and the "files" at `listing_of` that folder.
  Path begin_dataset_download(bool patient);
  static Path listing_of(const Path& snapshot);
  // Returns whether the repository has the file.
  bool fetch(const std::string& name);
  // Only now does the revision lead to the new folder.
  void finish_download() const;

 private:
  Path root() const { return cache_ / folder_name_; }
  Path snapshot() const { return root() / "snapshots" / commit_; }
  std::optional<std::string> known_commit() const;
  void check_can_write(const Path& folder) const;
  void put_file(const Path& path, const std::string& contents) const;  // all at once

  std::string revision_;
  HubClient client_;
  Path cache_;
  std::string folder_name_;
  std::string commit_;
};

}  // namespace zerotrain
