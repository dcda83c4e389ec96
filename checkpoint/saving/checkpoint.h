#pragma once

#include "checkpoint/saving/manifest.h"

namespace zerotrain {

// A checkpoint on disk, for reading on any layout. Any damage is thrown as a DamagedCheckpoint that
// names the file.
class Checkpoint {
 public:
  static bool is_at(const Path& folder) { return exists(folder / kManifestFile); }

  // Reads the manifest only.
  explicit Checkpoint(Path folder);

  const Path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  // The folder with the model's config.json and tokenizer.
  Path model_folder() const { return folder_ / "model"; }

  // Checks that every file is there, has its size, and is from this save. Reads only headers.
  void check_files() const;

  // Like `check_files`, but also checks every byte against the checksums. `only` restricts the
  // shards to one kind of state. The ranks of a job can divide this work among themselves.
  void verify(
      std::optional<StateKind> only = std::nullopt, int part = 0, int parts = 1,
      const std::function<void()>& progress = [] {}) const;

  // Throws InputError unless the checkpoint was trained from weights with this fingerprint.
  void check_base(const std::string& fingerprint, const std::string& base_name) const;

  // The contents of a file that the run put beside the manifest, if it did.
  std::optional<std::string> own_file(const std::string& name) const;

  // `slices` and `open` open only the files that hold that kind of state.
  std::vector<StoredSlice> slices(StateKind kind) const;
  TensorStore open(StateKind kind) const { return TensorStore(slices(kind)); }

 private:
  std::shared_ptr<const File> open_file(const FileRecord& record) const;
  std::vector<StoredSlice> slices_in(const FileRecord& record) const;

  Path folder_;
  Manifest manifest_;
};

}  // namespace zerotrain
