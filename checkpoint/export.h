// Writing a Hugging Face folder. Any number of processes write their slices straight into its
// files, so nobody gathers the model.
#pragma once

#include "checkpoint/tensor_store.h"

namespace zerotrain {

// A tensor of the model, and how it appears in a Hugging Face folder.
struct ExportedTensor {
  std::string name;
  Shape shape;
  std::string stored_name;
  DType dtype = DType::kFp32;
  bool frozen = false;  // then a checkpoint has none of its elements
};

// The contents of config.json, the tokenizer's files and so on, by name.
using ModelFiles = std::map<std::string, std::string>;

// All of a Hugging Face folder but the values of its weights.
struct ModelDescription {
  std::vector<ExportedTensor> tensors;
  ModelFiles files;
  std::string single_file;  // the one file for all weights, if it is not the usual shards

  // Converts every tensor, and says so in config.json.
  void set_dtype(DType dtype);
};

// Reads those files from a model's folder.
ModelFiles read_companion_files(const Path& folder);
const std::vector<std::string>& companion_file_names();

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

// The folder is built under another name, and appears only when it is whole. One process calls
// `create`, then all write their parts and `sync`, then the first calls `publish`.
class ModelWriter {
 public:
  ModelWriter(const ModelDescription& model, Path folder, int64_t shard_bytes = kDefaultShardBytes);

  void create() const;
  // The tensors, under the model's own names for them.
  TensorStore open();
  void sync() const;
  // Replaces what the folder held.
  void publish() const;
  // Removes what was not published.
  void discard() const noexcept;

 private:
  struct Shard {
    std::string file_name;
    std::string header;
    int64_t file_size = 0;
    std::vector<StoredSlice> tensors;
  };

  const ModelDescription& model_;
  Path folder_;
  Path partial_;
  std::vector<Shard> shards_;
  std::string index_;  // empty for a single shard
  std::vector<std::shared_ptr<const File>> open_files_;
};

// Copies the whole model from `source` in one process, a few megabytes at a time.
void write_model(const ModelDescription& model, const SliceSource& source, const Path& folder,
                 int64_t shard_bytes = kDefaultShardBytes);

// Copies part `part` of `parts` of a tensor, in the same way.
void copy_tensor(const ExportedTensor& tensor, const SliceSource& source, const TensorStore& target,
                 int part = 0, int parts = 1);

}  // namespace zerotrain
