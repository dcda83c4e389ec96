#include "checkpoint/export.h"

#include "checkpoint/safetensors.h"
#include "core/json.h"
#include "data/template_files.h"

namespace zerotrain {
namespace {

int64_t bytes_of(const ExportedTensor& tensor) {
  return element_count(tensor.shape) * size_of(tensor.dtype);
}

// In the model's order, but within a shard the widest types first, so that all stay aligned.
std::vector<std::vector<ExportedTensor>> divide(const std::vector<ExportedTensor>& tensors,
                                                int64_t shard_bytes) {
  std::vector<std::vector<ExportedTensor>> shards;
  int64_t filled = 0;
  for (const ExportedTensor& tensor : tensors) {
    if (shards.empty() || filled + bytes_of(tensor) > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += bytes_of(tensor);
  }
  for (std::vector<ExportedTensor>& shard : shards) {
    std::ranges::stable_sort(shard, std::greater(),
                             [](const auto& tensor) { return size_of(tensor.dtype); });
  }
  return shards;
}

Path with_suffix(const Path& folder, std::string_view suffix) { return Path(folder) += suffix; }

}  // namespace

void ModelDescription::set_dtype(DType dtype) {
  for (ExportedTensor& tensor : tensors) tensor.dtype = dtype;
  const auto config_file = files.find("config.json");
  if (config_file == files.end()) return;
  Json config = parse_json(config_file->second, {"config.json"});
  // transformers 5 renamed the key.
  if (config.contains("dtype")) config["dtype"] = torch_name_of(dtype);
  if (config.contains("torch_dtype") || !config.contains("dtype"))
    config["torch_dtype"] = torch_name_of(dtype);
  config_file->second = config.dump(2) + "\n";
}

const std::vector<std::string>& companion_file_names() {
  static const std::vector<std::string> kNames = {
      "config.json",       "generation_config.json",  "tokenizer.json",  "tokenizer_config.json",
      "added_tokens.json", "special_tokens_map.json", "vocab.json",      "merges.txt",
      "tokenizer.model",   kChatTemplateFile,         kToolsTemplateFile};
  return kNames;
}

ModelFiles read_companion_files(const Path& folder) {
  ModelFiles files;
  for (const std::string& name : companion_file_names()) {
    if (!exists(folder / name)) continue;
    files[name] = name.ends_with(".json") ? read_text_file(folder / name)
                                          : File::open_for_reading(folder / name).read_rest();
  }
  return files;
}

ModelWriter::ModelWriter(const ModelDescription& model, Path folder, int64_t shard_bytes)
    : model_(model), folder_(std::move(folder)), partial_(with_suffix(folder_, ".partial")) {
  const auto divided = divide(model.tensors, model.single_file.empty() ? shard_bytes : INT64_MAX);
  Json weight_map;
  int64_t total_bytes = 0;
  for (const std::vector<ExportedTensor>& tensors : divided) {
    const std::string file_name =
        !model.single_file.empty() ? model.single_file
        : divided.size() == 1
            ? "model.safetensors"
            : formatted("model-{:05}-of-{:05}.safetensors", shards_.size() + 1, divided.size());
    SafetensorsHeader header{.metadata = {{"format", "pt"}}};
    for (const ExportedTensor& tensor : tensors) {
      header.tensors.push_back({tensor.stored_name, tensor.dtype, tensor.shape});
      weight_map[tensor.stored_name] = file_name;
      total_bytes += bytes_of(tensor);
    }
    auto [bytes, file_size] = encode_safetensors_header(header);
    shards_.push_back({file_name, std::move(bytes), file_size});
    for (size_t i = 0; i < tensors.size(); ++i) {
      shards_.back().tensors.push_back({Slice::whole(tensors[i].name, tensors[i].shape),
                                        tensors[i].dtype, nullptr, header.tensors[i].offset});
    }
  }
  if (shards_.size() > 1) {
    index_ = Json{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}}.dump(2) +
             "\n";
  }
}

void ModelWriter::create() const {
  remove_all(partial_);
  create_directories(partial_);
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
  std::vector<StoredSlice> slices;
  for (const Shard& shard : shards_) {
    open_files_.push_back(
        std::make_shared<File>(File::open_for_writing(partial_ / shard.file_name)));
    for (StoredSlice tensor : shard.tensors) {
      tensor.file = open_files_.back();
      slices.push_back(std::move(tensor));
    }
  }
  return TensorStore(std::move(slices));
}

void ModelWriter::sync() const {
  for (const auto& file : open_files_) file->sync();
}

void ModelWriter::discard() const noexcept {
  std::error_code ignored;
  remove_all(partial_, ignored);
}

// The old folder is moved aside, not deleted, until the new one has its name.
void ModelWriter::publish() const {
  const Path replaced = with_suffix(folder_, ".replaced");
  if (exists(folder_)) {
    remove_all(replaced);
    rename(folder_, replaced);
  }
  zerotrain::publish(partial_, folder_);
  std::error_code ignored;  // an NFS server keeps files that are still open
  remove_all(replaced, ignored);
}

void copy_tensor(const ExportedTensor& tensor, const SliceSource& source, const TensorStore& target,
                 int part, int parts) {
  constexpr int64_t kPieceElements = int64_t{1} << 19;
  const Slice whole = Slice::whole(tensor.name, tensor.shape);
  const Range own = even_share(whole.size(), parts, part);
  std::vector<std::byte> bytes(std::min(own.size(), kPieceElements) * size_of(tensor.dtype));
  for (int64_t begin = own.begin; begin < own.end; begin += kPieceElements) {
    const Slice piece = whole.subslice({begin, std::min(begin + kPieceElements, own.end)});
    source(piece, tensor.dtype, bytes.data());
    target.write(piece, tensor.dtype, bytes.data());
  }
}

void write_model(const ModelDescription& model, const SliceSource& source, const Path& folder,
                 int64_t shard_bytes) {
  ModelWriter writer(model, folder, shard_bytes);
  writer.create();
  const TensorStore target = writer.open();
  for (const ExportedTensor& tensor : model.tensors) copy_tensor(tensor, source, target);
  writer.sync();
  writer.publish();
}

}  // namespace zerotrain
