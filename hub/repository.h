// One repository of a hub, in the standard Hugging Face cache and in its layout, so that
// transformers and zerotrain share their downloads.
#pragma once

#include "hub/hub_client.h"
#include "hub/settings.h"

namespace zerotrain {

// models--org--name/ or datasets--org--name/ holds blobs/<etag>, snapshots/<commit>/<file> (links
// to blobs) and refs/<revision>. If the cache lacks a file and cannot be written to, calls throw
// HubRefusal.
class CachedRepository {
 public:
  // `revision` is a branch, a tag or a commit; main, if it is empty.
  CachedRepository(const std::string& name, const std::string& revision, Log& log,
                   RepositoryKind kind = RepositoryKind::kModel);

  // The folder of the revision as it was fetched last. It may lack files.
  std::optional<Path> known_snapshot() const;

  // Asks the hub for the revision's current commit, and returns the folder that `fetch` fills.
  Path begin_download(bool patient);
  // Like `begin_download`, for a dataset. It also records the dataset's "card" and "files" in the
  // file that `listing_of` names.
  Path begin_dataset_download(bool patient);
  static Path listing_of(const Path& snapshot);
  // Downloads the file unless it is cached. Returns whether the repository has it.
  bool fetch(const std::string& name);
  // Points the revision at the new folder, which `known_snapshot` does not find before this call.
  void finish_download() const;

 private:
  Path root() const { return cache_ / folder_name_; }
  Path snapshot() const { return root() / "snapshots" / commit_; }
  std::optional<std::string> known_commit() const;
  void check_can_write(const Path& folder) const;
  void put_file(const Path& path, const std::string& contents) const;  // atomically

  std::string revision_;
  HubClient client_;
  Path cache_;
  std::string folder_name_;
  std::string commit_;
};

}  // namespace zerotrain
