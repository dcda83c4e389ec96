#include "checkpoint/formats/safetensors.h"

#include <array>
#include <bit>

#include "core/json.h"

namespace zerotrain {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLongestHeader = 100'000'000;  // the format's own limit
// In the order of DType.
constexpr std::array<std::string_view, 4> kDTypeNames = {"F32", "BF16", "F16", "F64"};

[[noreturn]] void reject(const File& file, std::string_view problem) {
  throw InputError("{}: {}. The file is truncated or damaged; copy or download it again",
                   file.path().string(), problem);
}

Json read_header_json(const File& file, int64_t& data_start) {
  uint64_t length = 0;
  if (file.size() < kLengthBytes) reject(file, "it is too short for a safetensors file");
  file.read_at(0, &length, kLengthBytes);
  if (std::string_view(reinterpret_cast<const char*>(&length), kLengthBytes) == "version ") {
    throw InputError("{} is a Git LFS pointer, not the weights; run \"git lfs pull\"",
                     file.path().string());
  }
  if (length > kLongestHeader || length > static_cast<uint64_t>(file.size() - kLengthBytes)) {
    reject(file, formatted("its header is said to have {} bytes, but the file has {}", length,
                           file.size()));
  }
  std::string text(length, '\0');
  file.read_at(kLengthBytes, text.data(), std::ssize(text));
  data_start = kLengthBytes + std::ssize(text);
  Json header = parse_json(text, {"the header of " + file.path().string()});
  if (!header.is_object()) reject(file, "its header is not a JSON object");
  return header;
}

TensorEntry read_entry(const File& file, const std::string& name, const Json& description,
                       int64_t data_start, Range& bytes) {
  TensorEntry entry{.name = name, .shape = description.at("shape")};
  const auto* known = std::ranges::find(kDTypeNames, description.at("dtype").get<std::string>());
  if (known != kDTypeNames.end()) entry.dtype = static_cast<DType>(known - kDTypeNames.begin());

  bytes = {description.at("data_offsets").at(0), description.at("data_offsets").at(1)};
  const int64_t available = file.size() - data_start;
  if (bytes.begin < 0 || bytes.end < bytes.begin || bytes.end > available) {
    reject(
        file,
        formatted("the offsets of the tensor {}, {} to {}, lie outside the file's {} bytes of data",
                  name, bytes.begin, bytes.end, available));
  }
  int64_t needed = entry.dtype ? size_of(*entry.dtype) : 1;
  for (const int64_t size : entry.shape) {
    if (size < 0 || __builtin_mul_overflow(needed, size, &needed)) {
      reject(file,
             formatted("the tensor {} has the impossible shape {}", name, describe(entry.shape)));
    }
  }
  if (entry.dtype && needed != bytes.size()) {
    reject(file, formatted("the tensor {} of shape {} needs {} bytes, but its offsets span {}",
                           name, describe(entry.shape), needed, bytes.size()));
  }
  entry.offset = data_start + bytes.begin;
  if (!entry.dtype) entry.foreign = {description.at("dtype"), bytes.size()};
  return entry;
}

}  // namespace

SafetensorsHeader read_safetensors_header(const File& file) {
  int64_t data_start = 0;
  const Json json = read_header_json(file, data_start);
  SafetensorsHeader header;
  std::multimap<int64_t, std::pair<int64_t, std::string>> by_offset;
  reading_json(file.path(), [&] {
    for (const auto& [name, description] : json.items()) {
      if (name == "__metadata__") {
        if (!description.is_null()) description.get_to(header.metadata);
        continue;
      }
      Range bytes;
      header.tensors.push_back(read_entry(file, name, description, data_start, bytes));
      if (!bytes.empty()) by_offset.emplace(bytes.begin, std::pair(bytes.end, name));
    }
  });
  int64_t end = 0;
  for (const auto& [begin, tensor] : by_offset) {
    if (begin < end)
      reject(file, formatted("the offsets of the tensor {} overlap another's", tensor.second));
    end = tensor.first;
  }
  return header;
}

EncodedHeader encode_safetensors_header(SafetensorsHeader& header) {
  Json json = {{"__metadata__", header.metadata}};
  int64_t end = 0;
  for (TensorEntry& tensor : header.tensors) {
    tensor.offset = std::exchange(end, end + tensor.bytes());
    const std::string_view type =
        tensor.dtype ? kDTypeNames.at(static_cast<size_t>(*tensor.dtype)) : tensor.foreign.name;
    json[tensor.name] = {
        {"dtype", type}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
  }
  std::string text = json.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (TensorEntry& tensor : header.tensors) tensor.offset += std::ssize(text);
  const int64_t file_size = std::ssize(text) + end;
  return {std::move(text), file_size};
}

bool is_inside_folder(const Path& name) {
  return !name.empty() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::ranges::none_of(name, [](const Path& part) { return part == ".."; });
}

}  // namespace zerotrain
