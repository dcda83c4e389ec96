#pragma once

#include <set>

#include "checkpoint/formats/pickle.h"
#include "checkpoint/formats/tensor_store.h"

namespace zerotrain {

// A file that torch.save wrote: an uncompressed zip of one pickle and the tensors' storages. Only
// the pickle is read; tensors stay in the file. Throws InputError.
class TorchFile {
 public:
  explicit TorchFile(const Path& path);

  const Path& path() const { return file_->path(); }
  const PickleNode& root() const { return pickle_.root(); }

  static std::optional<DType> dtype_of(const PickleNode& tensor);
  static bool is_floating_point(const PickleNode& tensor) { return dtype_of(tensor).has_value(); }
  static bool is_integral(const PickleNode& tensor) { return integer_type_of(tensor).has_value(); }

  // Where a contiguous floating-point or integer tensor lies, as a whole slice called `name`.
  StoredSlice locate(const PickleNode& tensor, const std::string& name) const;

  // `verify` checks a tensor's storage against the archive's CRC. `verify_all` checks part `part`
  // of `parts` of all the archive's entries.
  void verify(const PickleNode& tensor, const std::function<void()>& progress) const;
  void verify_all(int part, int parts, const std::function<void()>& progress) const;

  // The value of a number, or of a floating-point tensor with one element.
  std::optional<double> scalar(const PickleNode& value) const;

  // Reads a shape from a tuple, a list or a torch.Size.
  Shape shape_from(const PickleNode& sizes) const;

  struct Entry {
    int64_t header = 0;  // the offset of the entry's header in the file
    int64_t size = 0;
    uint32_t crc = 0;
  };

 private:
  void verify_entry(const std::string& name, const std::function<void()>& progress = [] {}) const;
  // In the result, `bytes` is the size of one element.
  static std::optional<ForeignType> integer_type_of(const PickleNode& tensor);
  std::string read_pickle() const;
  Range bytes_of(const std::string& entry) const;

  std::shared_ptr<const File> file_;
  std::map<std::string, Entry> entries_;  // by name within the archive's top folder
  mutable std::set<std::string> verified_;
  Pickle pickle_;
};

}  // namespace zerotrain
