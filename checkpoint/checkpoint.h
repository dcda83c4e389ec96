#pragma once

#include "checkpoint/manifest.h"

namespace zerotrain {

// A checkpoint on disk, for reading on any layout. What is wrong with it is a DamagedCheckpoint
// that names the file.
class Checkpoint {
 public:
  static bool is_at(const Path& folder) { return exists(folder / kManifestFile); }

  // Reads the manifest only.
  explicit Checkpoint(Path folder);

  const Path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  // Holds the model's config.json and tokenizer.
  Path model_folder() const { return folder_ / "model"; }

  // Checks that every file is there, has its size, and is from this save. Reads only headers.
  void check_files() const;

  // Also checks every byte, of the model's files and of one kind of state or all. The ranks of a
  // job can divide this among themselves.
  void verify(std::optional<StateKind> only = std::nullopt, int part = 0, int parts = 1) const;

  // Opens only the files of that kind.
  TensorStore open(StateKind kind) const;

  ModelDescription describe_model() const;

 private:
  std::shared_ptr<const File> open_file(const FileRecord& record) const;
  std::vector<StoredSlice> slices_in(const FileRecord& record) const;

  Path folder_;
  Manifest manifest_;
};

}  // namespace zerotrain
