// All of a Hugging Face folder but the values of its weights.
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
  bool frozen = false;  // then a checkpoint has none of its elements
  // If the folder has a matrix for each expert and projection: their names, in the elements' order.
  std::vector<std::string> stored_parts;
  bool nf4 = false;  // it is frozen, and has the NF4 values of the base's

  // What the folder has of it, in that order.
  std::vector<TensorEntry> entries() const;
};

// A tensor of the input that the model has no place for. It goes on unchanged.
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
  std::vector<PassThroughTensor> carried;
  std::string history;      // of the run that trained it, for the weights' metadata
  std::string single_file;  // the one file for all weights, if it is not the usual shards

  // About what it takes on a disk. With `bytes_each`, as a checkpoint that holds that much for each
  // element that is not frozen.
  int64_t stored_bytes(std::optional<int64_t> bytes_each = std::nullopt) const;

  // These four do nothing without a config.json.
  void set_config(const std::string& key, const Json& value);
  void remove_from_config(const std::string& key);
  std::optional<DType> stated_dtype() const;
  void state_dtype(DType dtype);

  // Converts every tensor, and states that.
  void set_dtype(DType dtype);
  // No tensor but a frozen one is stored more coarsely than this, and none is loaded so.
  void keep_precision(DType dtype);

  // If a wrapper's head is not tied, says so for its language model too, whose class can be loaded
  // alone.
  void untie_language_model();
  // Raises the count of positions that the config states, unless that would change the model.
  void extend_context(int64_t length);

  // The tokens at which generation stops.
  std::vector<int32_t> stop_ids() const;
  void add_stop_token(int32_t id);
};

}  // namespace zerotrain
