#include "checkpoint/export/export.h"

#include "core/json.h"

namespace zerotrain {
namespace {

// Assigns the tensors to files in the model's order. Within a file the widest types come first, so
// that all tensors stay aligned.
std::vector<std::vector<TensorEntry>> divide(const ModelDescription& model, int64_t shard_bytes) {
  std::vector<std::vector<TensorEntry>> shards;
  int64_t filled = 0;
  const auto add = [&](const TensorEntry& tensor) {
    if (shards.empty() || filled + tensor.bytes() > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += tensor.bytes();
  };
  for (const ExportedTensor& tensor : model.tensors) std::ranges::for_each(tensor.entries(), add);
  for (const PassThroughTensor& tensor : model.pass_through) add(tensor.entry());
  for (std::vector<TensorEntry>& shard : shards) {
    std::ranges::stable_sort(shard, std::greater(), [](const TensorEntry& tensor) {
      return tensor.bytes() / std::max<int64_t>(element_count(tensor.shape), 1);
    });
  }
  return shards;
}

}  // namespace

ModelWriter::ModelWriter(const ModelDescription& model, const Path& folder, int64_t shard_bytes)
    : model_(model), folder_(folder), partial_(folder_.staging()) {
  std::vector<std::string> beside;
  for (const auto& [name, contents] : model.files) beside.push_back(name);
  const auto divided = divide(model, model.single_file.empty() ? shard_bytes : INT64_MAX);
  Json weight_map;
  int64_t total_bytes = 0;
  for (const std::vector<TensorEntry>& tensors : divided) {
    const std::string file_name =
        !model.single_file.empty() ? model.single_file
        : divided.size() == 1
            ? "model.safetensors"
            : formatted("model-{:05}-of-{:05}.safetensors", shards_.size() + 1, divided.size());
    for (const TensorEntry& tensor : tensors) {
      weight_map[tensor.name] = file_name;
      total_bytes += tensor.bytes();
    }
    SafetensorsHeader header{tensors, {{"format", "pt"}, {kWrittenBesideKey, join(beside, ",")}}};
    if (!model.history.empty()) header.metadata[kHistoryKey] = model.history;
    auto [bytes, file_size] = encode_safetensors_header(header);
    shards_.push_back({file_name, std::move(bytes), file_size, std::move(header.tensors)});
  }
  if (shards_.size() > 1) {
    index_ = Json{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}}.dump(2) +
             "\n";
  }
}

void ModelWriter::create() {
  create_directories(partial_);
  if (!lock_) {
    File folder = File::open_folder(partial_);
    if (!folder.try_lock())
      throw InputError("another job is writing {}; choose another folder", partial_.string());
    lock_ = std::move(folder);
  }
  for (const auto& stale : std::vector(std::filesystem::directory_iterator(partial_), {}))
    remove_all(stale.path());
  for (const auto& [name, contents] : model_.files) {
    const Path parent = (partial_ / name).parent_path();
    create_directories(parent);
    write_file(partial_ / name, contents);
    File::open_folder(parent).sync();
  }
  if (!index_.empty()) write_file(partial_ / "model.safetensors.index.json", index_);
  for (const Shard& shard : shards_) {
    const File file = File::create(partial_ / shard.file_name);
    file.append(shard.header);
    file.resize(shard.file_size);
  }
}

TensorStore ModelWriter::open() {
  open_files_.clear();
  for (const Shard& shard : shards_) {
    open_files_.push_back(
        std::make_shared<File>(File::open_for_writing(partial_ / shard.file_name)));
    for (const TensorEntry& tensor : shard.tensors)
      places_[tensor.name] = {open_files_.back(), tensor.offset};
  }
  std::vector<StoredSlice> slices;
  for (const ExportedTensor& tensor : model_.tensors) {
    Range part;
    for (const TensorEntry& entry : tensor.entries()) {
      const auto& [file, offset] = places_.at(entry.name);
      part = {part.end, part.end + element_count(entry.shape)};
      slices.push_back(
          {Slice::whole(tensor.name, tensor.shape).subslice(part), tensor.dtype, file, offset});
    }
  }
  return TensorStore(std::move(slices));
}

void ModelWriter::write_pass_through(int part, int parts,
                                     const std::function<void()>& progress) const {
  for (size_t i = part; i < model_.pass_through.size(); i += parts) {
    auto place = places_.at(model_.pass_through[i].entry().name);
    model_.pass_through[i].copy_to([&](const void* data, int64_t bytes) {
      place.first->write_at(std::exchange(place.second, place.second + bytes), data, bytes);
      progress();
    });
  }
}

void ModelWriter::sync() const {
  for (const auto& file : open_files_) file->sync();
}

void ModelWriter::discard() const noexcept {
  std::error_code ignored;
  if (lock_) remove_all(partial_, ignored);
}

void ModelWriter::publish() const { folder_.install(partial_); }

void copy_tensor(const ExportedTensor& tensor, const SliceSource& source, const TensorStore& target,
                 int part, int parts) {
  constexpr int64_t kChunkElements = int64_t{1} << 19;
  const Slice whole = Slice::whole(tensor.name, tensor.shape);
  const Range own = even_share(whole.size(), parts, part);
  std::vector<std::byte> bytes(std::min(own.size(), kChunkElements) * size_of(tensor.dtype));
  for (int64_t begin = own.begin; begin < own.end; begin += kChunkElements) {
    const Slice chunk = whole.subslice({begin, std::min(begin + kChunkElements, own.end)});
    source(chunk, tensor.dtype, bytes.data());
    target.write(chunk, tensor.dtype, bytes.data());
  }
}

void write_model(const ModelDescription& model, const SliceSource& source, const Path& folder,
                 int64_t shard_bytes) {
  ModelWriter writer(model, folder, shard_bytes);
  try {
    writer.create();
    const TensorStore target = writer.open();
    for (const ExportedTensor& tensor : model.tensors) copy_tensor(tensor, source, target);
    writer.write_pass_through();
    writer.sync();
    writer.publish();
  } catch (const std::exception&) {
    writer.discard();
    throw;
  }
}

}  // namespace zerotrain
