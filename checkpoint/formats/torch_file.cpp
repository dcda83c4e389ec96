#include "checkpoint/formats/torch_file.h"

#include <zlib.h>

#include <cstring>

#include "core/error.h"

namespace zerotrain {
namespace {

constexpr int64_t kLargestPickle = int64_t{1} << 29;
constexpr int64_t kInZip64Field = 0xFFFFFFFF;

[[noreturn]] void reject_zip(const File& file, std::string_view problem) {
  throw InputError("{} is truncated, damaged or not from torch.save: {}", file.path().string(),
                   problem);
}

// Some bytes of the file, and the little-endian fields in them.
class Record {
 public:
  Record(const File& file, int64_t offset, int64_t size) : file_(file) {
    if (offset < 0 || size < 0 || size > kLargestPickle || offset > file.size() - size)
      reject_zip(file, "a record lies outside it");
    bytes_.resize(size);
    file.read_at(offset, bytes_.data(), size);
  }

  const std::string& bytes() const { return bytes_; }

  std::string_view text(int64_t at, int64_t size) const {
    if (at > std::ssize(bytes_) - size) reject_zip(file_, "a record ends early");
    return std::string_view(bytes_).substr(at, size);
  }

  int64_t number(int64_t at, int size) const {
    int64_t value = 0;
    std::memcpy(&value, text(at, size).data(), size);
    return value;
  }

 private:
  const File& file_;
  std::string bytes_;
};

// Field offsets are those of PKWARE's APPNOTE, sections 4.3.12 to 4.3.16.
Record read_central_directory(const File& file) {
  const int64_t tail_size = std::min<int64_t>(file.size(), 66'000);
  const Record tail(file, file.size() - tail_size, tail_size);
  const auto end = static_cast<int64_t>(tail.bytes().rfind("PK\5\6"));
  if (end < 0 && file.size() > 0 && Record(file, 0, 1).bytes() == "\x80") {
    throw InputError(
        "{} is in the format of PyTorch before 1.6. Load and save it again with a newer one",
        file.path().string());
  }
  if (end < 0) reject_zip(file, "it is not a complete zip archive");
  if (end < 20 || tail.text(end - 20, 4) != "PK\6\7")
    return {file, tail.number(end + 16, 4), tail.number(end + 12, 4)};
  const Record zip64_end(file, tail.number(end - 12, 8), 56);
  return {file, zip64_end.number(48, 8), zip64_end.number(40, 8)};
}

std::map<std::string, TorchFile::Entry> list_entries(const File& file) {
  const Record directory = read_central_directory(file);
  std::map<std::string, TorchFile::Entry> entries;
  for (int64_t at = 0; at < std::ssize(directory.bytes());) {
    const std::string_view name = directory.text(at + 46, directory.number(at + 28, 2));
    if (directory.number(at + 10, 2) != 0) reject_zip(file, formatted("{} is compressed", name));
    int64_t size = directory.number(at + 24, 4);
    int64_t stored_size = directory.number(at + 20, 4);
    int64_t header = directory.number(at + 42, 4);
    const int64_t extras = at + 46 + std::ssize(name);
    const int64_t extras_end = extras + directory.number(at + 30, 2);
    for (int64_t extra = extras; extra < extras_end; extra += 4 + directory.number(extra + 2, 2)) {
      if (directory.number(extra, 2) != 1) continue;
      // The zip64 extra field holds, in this order, whichever of these values did not fit 32 bits.
      int64_t next = extra + 4;
      for (int64_t* field : {&size, &stored_size, &header}) {
        if (*field == kInZip64Field) *field = directory.number(std::exchange(next, next + 8), 8);
      }
    }
    entries[std::string(name.substr(name.find('/') + 1))] = {
        header, size, static_cast<uint32_t>(directory.number(at + 16, 4))};
    at = extras_end + directory.number(at + 32, 2);
  }
  return entries;
}

// The arguments of _rebuild_tensor_v2, under the wrappers of a Parameter or of added attributes.
const PickleNode& tensor_arguments(const PickleNode& tensor) {
  const PickleNode& inner =
      tensor.text.starts_with("torch._utils._rebuild_parameter") ? tensor.item(0) : tensor;
  return inner.text == "torch._tensor._rebuild_from_type_v2" ? inner.item(2) : inner;
}

template <class Type>
std::optional<Type> by_storage(const PickleNode& tensor, const std::map<std::string, Type>& types) {
  const PickleNode& storage = tensor_arguments(tensor).item(0);
  const auto type = types.find(storage.item(1).text);
  if (storage.kind != PickleNode::Kind::kPersistentId || type == types.end()) return std::nullopt;
  return type->second;
}

}  // namespace

TorchFile::TorchFile(const Path& path)
    : file_(std::make_shared<File>(File::open_for_reading(path))),
      entries_(list_entries(*file_)),
      pickle_(read_pickle(), path.string()) {}

Range TorchFile::bytes_of(const std::string& entry) const {
  const auto found = entries_.find(entry);
  if (found == entries_.end()) reject_zip(*file_, formatted("it has no {}", entry));
  const auto [header_offset, size, crc] = found->second;
  const Record header(*file_, header_offset, 30);
  const int64_t begin = header_offset + 30 + header.number(26, 2) + header.number(28, 2);
  if (size < 0 || size > file_->size() - begin)
    reject_zip(*file_, formatted("{} lies outside it", entry));
  return {begin, begin + size};
}

// torch.save writes a CRC of 0 if it was told to compute none.
void TorchFile::verify_entry(const std::string& name, const std::function<void()>& progress) const {
  const Range bytes = bytes_of(name);
  if (entries_.at(name).crc == 0 || !verified_.insert(name).second) return;
  uLong crc = 0;
  file_->for_each_chunk(bytes, [&](std::string_view chunk) {
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
    progress();
  });
  if (crc != entries_.at(name).crc)
    reject_zip(*file_,
               formatted("{} does not match its CRC. Copy or download the file again", name));
}

void TorchFile::verify(const PickleNode& tensor, const std::function<void()>& progress) const {
  verify_entry("data/" + tensor_arguments(tensor).item(0).item(2).text, progress);
}

std::optional<double> TorchFile::scalar(const PickleNode& value) const {
  if (!is_floating_point(value)) return value.number();
  const StoredSlice stored = locate(value, "a number");
  if (stored.slice.size() != 1) return std::nullopt;
  verify(value, [] {});
  float number = 0;
  TensorStore({stored}).read(stored.slice, DType::kFp32, &number);
  return number;
}

void TorchFile::verify_all(int part, int parts, const std::function<void()>& progress) const {
  int index = 0;
  for (const auto& [name, entry] : entries_) {
    if (index++ % parts == part) verify_entry(name, progress);
  }
}

std::string TorchFile::read_pickle() const {
  verify_entry("data.pkl");
  const Range bytes = bytes_of("data.pkl");
  return Record(*file_, bytes.begin, bytes.size()).bytes();
}

Shape TorchFile::shape_from(const PickleNode& sizes) const {
  Shape shape;
  int64_t count = 1;
  for (const PickleNode* size : (sizes.text == "torch.Size" ? sizes.item(0) : sizes).items) {
    if (size->kind != PickleNode::Kind::kInteger || size->integer < 0 ||
        size->integer > kLargestTensor / count) {
      reject_zip(*file_, "a tensor has an impossible shape");
    }
    count *= std::max<int64_t>(size->integer, 1);
    shape.push_back(size->integer);
  }
  return shape;
}

std::optional<DType> TorchFile::dtype_of(const PickleNode& tensor) {
  const std::map<std::string, DType> dtypes = {{"torch.FloatStorage", DType::kFp32},
                                               {"torch.BFloat16Storage", DType::kBf16},
                                               {"torch.HalfStorage", DType::kFp16},
                                               {"torch.DoubleStorage", DType::kFp64}};
  return by_storage(tensor, dtypes);
}

std::optional<ForeignType> TorchFile::integer_type_of(const PickleNode& tensor) {
  return by_storage<ForeignType>(tensor, {{"torch.LongStorage", {"I64", 8}},
                                          {"torch.IntStorage", {"I32", 4}},
                                          {"torch.ShortStorage", {"I16", 2}},
                                          {"torch.CharStorage", {"I8", 1}},
                                          {"torch.ByteStorage", {"U8", 1}},
                                          {"torch.BoolStorage", {"BOOL", 1}}});
}

StoredSlice TorchFile::locate(const PickleNode& tensor, const std::string& name) const {
  const std::optional<DType> dtype = dtype_of(tensor);
  std::optional<ForeignType> foreign = integer_type_of(tensor);
  if (!dtype && !foreign) reject_zip(*file_, formatted("{} is not a tensor", name));
  const PickleNode& arguments = tensor_arguments(tensor);
  const PickleNode& storage = arguments.item(0);
  const Shape shape = shape_from(arguments.item(2));
  int64_t count = 1;
  for (size_t dim = shape.size(); dim-- > 0; count *= shape[dim]) {
    if (shape[dim] > 1 && count > 0 && arguments.item(3).item(dim).integer != count)
      reject_zip(*file_, formatted("{} is not contiguous", name));
  }
  const Range bytes = bytes_of("data/" + storage.item(2).text);
  const int64_t element = foreign ? foreign->bytes : size_of(dtype.value());
  const int64_t first = arguments.item(1).integer;
  if (first < 0 || first > bytes.size() / element - count)
    reject_zip(*file_, formatted("{} lies outside its storage", name));
  if (foreign) foreign->bytes *= count;
  return {Slice::whole(name, shape), dtype.value_or(DType::kFp32), file_,
          bytes.begin + first * element, foreign};
}

}  // namespace zerotrain
