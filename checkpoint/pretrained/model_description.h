// Describes everything in a Hugging Face folder except the values of its weights.
#pragma once

#include "checkpoint/formats/tensor_store.h"
#include "text/companion_files.h"

namespace zerotrain {

// A tensor of the model, and how it appears in the folder.
struct ExportedTensor {
  std::string name;
  Shape shape;
  std::string stored_name;
  DType dtype = DType::kFp32;
  bool frozen = false;  // a checkpoint stores none of a frozen tensor's elements
  // If the folder stores a matrix for each expert and projection, these are the matrices' names, in
  // the order of the tensor's elements.
  std::vector<std::string> stored_parts;
  bool nf4 = false;  // the tensor is frozen, and has the NF4 values of the base's tensor

  // The entries that the folder has for this tensor, in the order of its elements.
  std::vector<TensorEntry> entries() const;
};

// A tensor of the input that the model does not use. It is exported unchanged.
struct PassThroughTensor {
  std::vector<StoredSlice> slices;

  TensorEntry entry() const;
  // Passes all its bytes to `sink`, a few megabytes at a time.
  void copy_to(const std::function<void(const void* data, int64_t bytes)>& sink) const;
};

// The contents of config.json, the tokenizer's files and so on, by name.
using ModelFiles = std::map<std::string, std::string>;

ModelFiles read_companion_files(const CompanionFiles& files);

// The type that transformers loads a model in, by its config.json.
std::optional<DType> dtype_stated_in(const Json& config);

struct ModelDescription {
  std::vector<ExportedTensor> tensors;
  ModelFiles files;
  std::vector<PassThroughTensor> pass_through;
  std::string history;      // the training run's history, for the weights' metadata
  std::string single_file;  // the one file for all weights, if it is not the usual shards

  // An estimate of the model's size on disk. With `bytes_each`, it is the size of a checkpoint that
  // holds that many bytes for each element that is not frozen.
  int64_t stored_bytes(std::optional<int64_t> bytes_each = std::nullopt) const;

  // The functions that read or edit config.json do nothing if the model has none.
  void set_config(const std::string& key, const Json& value);
  void remove_from_config(const std::string& key);
  std::optional<DType> stated_dtype() const;
  void state_dtype(DType dtype);

  // Sets every tensor's type, and states that type in config.json.
  void set_dtype(DType dtype);
  // Makes sure that no tensor is loaded in a coarser type than `dtype`, and that only frozen
  // tensors are stored in one.
  void keep_precision(DType dtype);

  // If a multimodal checkpoint's head is not tied, says so in its language model's config too,
  // since that model can be loaded alone.
  void untie_language_model();
  // Raises max_position_embeddings in the config, unless that would change the model.
  void extend_context(int64_t length);

  // The tokens at which generation stops.
  std::vector<int32_t> stop_ids() const;
  void add_stop_token(int32_t id);
};

}  // namespace zerotrain
