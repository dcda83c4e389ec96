#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "checkpoint/formats/safetensors.h"

namespace zerotrain {

// A slice whose elements lie one after another in a file.
struct StoredSlice {
  Slice slice;
  DType dtype = DType::kFp32;
  std::shared_ptr<const File> file;
  int64_t offset = 0;
  std::optional<ForeignType> foreign;  // if set, `dtype` is unused and no store can read the slice
  // Set if the elements must be computed, as a quantized tensor's are. It writes a range of them to
  // `target`, in `dtype`.
  std::function<void(Range elements, void* target)> expand;

  void read(Range elements, void* target) const;
};

// Tensors that lie in files, in slices. A Hugging Face folder is a store with one slice for each
// tensor, and a checkpoint is a store with many, so loading, resuming on another layout, exporting
// and consolidating are all `read` and `write`. Safe from several threads.
class TensorStore {
 public:
  TensorStore() = default;
  // The slices of a tensor must not overlap.
  explicit TensorStore(std::vector<StoredSlice> slices);

  // Any one slice of a tensor, for its shape and type; null if there is none.
  const StoredSlice* find(const std::string& tensor) const;
  // Adds the tensors of `other` that this store has no part of.
  void fill_in_from(const TensorStore& other) {
    tensors_.insert(other.tensors_.begin(), other.tensors_.end());
  }
  // Replaces all of a tensor's slices by this one.
  void replace(StoredSlice whole);
  // Makes `tensor` available under another name too.
  void alias(const std::string& tensor, const std::string& other_name);
  // The returned source reads from this store, which must outlive it.
  SliceSource source() const { return std::bind_front(&TensorStore::read, this); }

  // `read` and `write` touch only the bytes that `slice` needs, and convert between types with
  // stochastic rounding. They throw if the store lacks part of the slice.
  void read(const Slice& slice, DType dtype, void* target) const;
  void write(const Slice& slice, DType dtype, const void* source) const;

 private:
  struct Entry {
    StoredSlice stored;
    Range span;     // from its first element's position in the tensor to just past its last
    int64_t reach;  // the greatest end of this span and those before it
  };

  template <class Visit>
  void for_each_overlap(const Slice& slice, const Visit& visit) const;

  std::map<std::string, std::vector<Entry>> tensors_;  // each sorted by the start of the span
};

}  // namespace zerotrain
