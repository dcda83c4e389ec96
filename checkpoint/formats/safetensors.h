// The safetensors format: an 8-byte length, a JSON header of that length, then raw tensors.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/dtype.h"
#include "core/file.h"
#include "core/slice.h"

namespace zerotrain {

// The most elements that a file may claim for a tensor, so that its bytes cannot overflow.
constexpr int64_t kLargestTensor = int64_t{1} << 48;

// A tensor type that zerotrain copies but never computes with.
struct ForeignType {
  std::string name;   // the name in safetensors, such as "I64"
  int64_t bytes = 0;  // the size of the whole tensor
};

struct TensorEntry {
  std::string name;
  std::optional<DType> dtype;  // none for integers and other types that we do not train
  Shape shape;
  int64_t offset = 0;   // from the start of the file
  ForeignType foreign;  // set where `dtype` is not

  int64_t bytes() const { return dtype ? element_count(shape) * size_of(*dtype) : foreign.bytes; }
};

struct SafetensorsHeader {
  std::vector<TensorEntry> tensors;
  std::map<std::string, std::string> metadata;
};

// Checks every entry against the file's size. Throws InputError.
SafetensorsHeader read_safetensors_header(const File& file);

struct EncodedHeader {
  std::string bytes;
  int64_t file_size = 0;
};

// Lays the tensors out in their order, and sets their offsets.
EncodedHeader encode_safetensors_header(SafetensorsHeader& header);

// Whether `name` stays inside the folder that it is looked up in.
bool is_inside_folder(const Path& name);

}  // namespace zerotrain
