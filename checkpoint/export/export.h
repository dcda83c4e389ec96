// Writing a Hugging Face folder. Any number of processes write their slices straight into its
// files, so nobody gathers the model.
#pragma once

#include "checkpoint/export/model_folder.h"

namespace zerotrain {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

// The folder is built under another name, and appears only when it is complete. One process calls
// `create`, then all write their parts and `sync`, then the first calls `publish`.
class ModelWriter {
 public:
  ModelWriter(const ModelDescription& model, const Path& folder,
              int64_t shard_bytes = kDefaultShardBytes);

  void create();
  // Opens the files for writing. The store has the tensors under the model's own names for them.
  TensorStore open();
  // Copies part `part` of `parts` of the pass-through tensors.
  void write_pass_through(
      int part = 0, int parts = 1, const std::function<void()>& progress = [] {}) const;
  void sync() const;
  // Replaces the model that the folder held.
  void publish() const;
  // Removes the unpublished folder, if this process created it.
  void discard() const noexcept;

 private:
  struct Shard {
    std::string file_name;
    std::string header;
    int64_t file_size = 0;
    std::vector<TensorEntry> tensors;
  };

  const ModelDescription& model_;
  ModelFolder folder_;
  Path partial_;
  std::optional<File> lock_;
  std::vector<Shard> shards_;
  std::string index_;  // empty for a single shard
  std::vector<std::shared_ptr<const File>> open_files_;
  // Each tensor's file and offset, by its stored name.
  std::map<std::string, std::pair<std::shared_ptr<const File>, int64_t>> places_;
};

// Copies the whole model from `source` in one process, a few megabytes at a time.
void write_model(const ModelDescription& model, const SliceSource& source, const Path& folder,
                 int64_t shard_bytes = kDefaultShardBytes);

// Copies part `part` of `parts` of a tensor, a few megabytes at a time.
void copy_tensor(const ExportedTensor& tensor, const SliceSource& source, const TensorStore& target,
                 int part = 0, int parts = 1);

}  // namespace zerotrain
