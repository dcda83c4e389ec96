#include "checkpoint/pretrained/weight_files.h"

#include <set>

#include "checkpoint/formats/safetensors.h"
#include "checkpoint/formats/torch_file.h"
#include "core/checksum.h"
#include "core/json.h"

namespace zerotrain {
namespace {

// Masks and tables that old versions of transformers saved beside the weights.
bool is_derived_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
         name.ends_with(".embed_positions") || name.ends_with(".masked_bias") ||
         name.ends_with(".inv_freq");
}

// The names that a tensor may be stored under, most usual first.
std::vector<std::string> stored_names_of(const std::string& name,
                                         const Architecture& architecture) {
  const ModuleNames& modules = architecture.names;
  std::vector<std::string> names = {name};
  if (name.starts_with(modules.base)) names.push_back(name.substr(modules.base.size()));
  const std::string head = modules.head + ".weight";
  if (name == head || (architecture.tied_head && name == modules.embedding + ".weight"))
    names.insert(names.end(), {head, "lm_head.weight"});
  for (const std::string& own : std::vector(names)) {
    for (const auto& [part, stored] : modules.stored_as) {
      if (const size_t at = own.find(part); at != std::string::npos)
        names.push_back(std::string(own).replace(at, part.size(), stored));
    }
  }
  return names;
}

// The names of the matrices that some files have in place of a tensor of all the experts; none for
// any other tensor.
std::vector<std::string> parts_of(const std::string& name, const Shape& shape,
                                  const Architecture& architecture) {
  if (!is_expert_tensor(name) || shape.size() != 3 ||
      architecture.expert_tensors().value().layout != WeightLayout::kOutIn)
    return {};
  std::vector<std::string> parts;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    for (const std::string& projection : architecture.names.expert_modules_in(name))
      parts.push_back(
          formatted("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, projection));
  }
  return parts;
}

using SlicesByName = std::map<std::string, std::vector<StoredSlice>>;

// Describes the tensor under the first of its names that the files have, as one tensor or as a
// matrix for each expert.
ExportedTensor stored_form_of(const TensorSpec& tensor, const SlicesByName& stored,
                              const Architecture& architecture) {
  for (const std::string& name : stored_names_of(tensor.name, architecture)) {
    ExportedTensor form{tensor.name, tensor.shape, name};
    if (stored.contains(name)) return form;
    form.stored_parts = parts_of(name, tensor.shape, architecture);
    if (std::ranges::any_of(form.stored_parts,
                            [&](const std::string& part) { return stored.contains(part); }))
      return form;
  }
  return {tensor.name, tensor.shape, tensor.name};
}

std::vector<StoredSlice> take_slices(SlicesByName& unused, const TensorEntry& entry,
                                     const Path& origin) {
  const auto found = unused.find(entry.name);
  if (found == unused.end() || found->second[0].foreign) {
    throw InputError(
        "{}: the tensor {} is missing, or is not floating-point. Check that config.json "
        "belongs to these weights",
        origin.string(), entry.name);
  }
  if (const StoredSlice& any = found->second[0]; any.slice.shape != entry.shape) {
    throw InputError(
        "{}: the tensor {} has the shape {}, but config.json implies {}. Check that it belongs "
        "to these weights",
        any.file->path().string(), entry.name, describe(any.slice.shape), describe(entry.shape));
  }
  return std::move(unused.extract(found).mapped());
}

std::vector<StoredSlice> list_pickled_tensors(const Path& path) {
  const TorchFile file(path);
  std::vector<StoredSlice> tensors;
  for (const auto& [name, tensor] : file.root().entries) {
    if (is_derived_buffer(name->text)) continue;
    if (TorchFile::is_floating_point(*tensor) || TorchFile::is_integral(*tensor))
      tensors.push_back(file.locate(*tensor, name->text));
  }
  return tensors;
}

const WeightsFormat* format_in(const Path& folder) {
  const auto* format = std::ranges::find_if(kWeightsFormats, [&](const WeightsFormat& names) {
    return exists(folder / names.file) || exists(folder / names.index);
  });
  return format == kWeightsFormats.end() ? nullptr : format;
}

}  // namespace

std::vector<std::string> files_in_index(const Path& index_file) {
  const Json index = read_json_object(index_file);
  std::set<std::string> files;
  reading_json(index_file, [&] {
    for (const auto& [tensor, file] : index.at("weight_map").items()) {
      if (!is_inside_folder(file.get<std::string>())) {
        throw InputError(
            "{} puts the tensor {} in {}, outside the model's folder; it must name a file inside",
            index_file.string(), tensor, excerpt(file));
      }
      files.insert(file.get<std::string>());
    }
  });
  return {files.begin(), files.end()};
}

bool has_stored_tensors(const Path& folder) { return format_in(folder) != nullptr; }

std::vector<StoredSlice> list_tensors_in(const Path& file) {
  if (file.extension() == ".bin") return list_pickled_tensors(file);
  const auto opened = std::make_shared<File>(File::open_for_reading(file));
  std::vector<StoredSlice> tensors;
  for (const TensorEntry& entry : read_safetensors_header(*opened).tensors) {
    tensors.push_back({Slice::whole(entry.name, entry.shape), entry.dtype.value_or(DType::kFp32),
                       opened, entry.offset});
    if (!entry.dtype) tensors.back().foreign = entry.foreign;
  }
  return tensors;
}

std::vector<StoredSlice> list_stored_tensors(const Path& folder) {
  const WeightsFormat* format = format_in(folder);
  if (format == nullptr) {
    throw InputError(
        "{} has no {} or {}, and no index of their shards. Save the model's weights there, or "
        "start from random ones with --from-scratch",
        folder.string(), kWeightsFormats[0].file, kWeightsFormats[1].file);
  }
  if (exists(folder / format->file)) return list_tensors_in(folder / format->file);
  std::vector<StoredSlice> tensors;
  std::map<std::string, std::string> file_of_tensor;
  for (const std::string& name : files_in_index(folder / format->index)) {
    for (StoredSlice& tensor : list_tensors_in(folder / name)) {
      if (const auto [other, is_new] = file_of_tensor.emplace(tensor.slice.tensor, name); !is_new) {
        throw InputError("{}: the tensor {} is in both {} and {}; keep one", folder.string(),
                         other->first, other->second, name);
      }
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

bool has_distinct_head(const std::vector<StoredSlice>& stored, const Architecture& architecture) {
  Architecture untied = architecture;
  untied.tied_head = false;
  const auto find = [&](const std::string& module) {
    const std::vector<std::string> names = stored_names_of(module + ".weight", untied);
    return std::ranges::find_if(stored, [&](const StoredSlice& tensor) {
      return !tensor.foreign && std::ranges::count(names, tensor.slice.tensor) > 0;
    });
  };
  const auto embedding = find(architecture.names.embedding);
  const auto head = find(architecture.names.head);
  if (embedding == stored.end() || head == stored.end()) return false;
  if (embedding->slice.shape != head->slice.shape) return true;
  if (embedding->file == head->file && embedding->offset == head->offset) return false;

  constexpr int64_t kChunk = int64_t{1} << 18;
  const TensorStore both({*embedding, *head});
  const auto chunk_of = [&](const Slice& whole, int64_t first) {
    const Slice chunk = whole.subslice({first, std::min(first + kChunk, whole.size())});
    std::vector<float> values(chunk.size());
    both.read(chunk, DType::kFp32, values.data());
    return values;
  };
  for (int64_t first = 0; first < head->slice.size(); first += kChunk) {
    if (chunk_of(embedding->slice, first) != chunk_of(head->slice, first)) return true;
  }
  return false;
}

PretrainedWeights match_weights(std::vector<StoredSlice> stored,
                                const std::vector<TensorSpec>& needed,
                                const Architecture& architecture, const Path& origin, Log& log) {
  SlicesByName unused;
  for (StoredSlice& slice : stored) unused[slice.slice.tensor].push_back(std::move(slice));

  std::vector<StoredSlice> matched;
  std::vector<ExportedTensor> tensors;
  for (const TensorSpec& tensor : needed) {
    ExportedTensor& form = tensors.emplace_back(stored_form_of(tensor, unused, architecture));
    int64_t first = 0;
    for (const TensorEntry& entry : form.entries()) {
      for (StoredSlice& part : take_slices(unused, entry, origin)) {
        form.dtype = part.dtype;
        std::tie(part.slice.tensor, part.slice.shape) = std::tie(tensor.name, tensor.shape);
        part.slice.box.offset += first;
        matched.push_back(std::move(part));
      }
      first += element_count(entry.shape);
    }
    // A copy under another name, such as a tied head's, is dropped, since training would not update
    // it.
    for (const std::string& other : stored_names_of(tensor.name, architecture)) unused.erase(other);
  }

  std::vector<PassThroughTensor> pass_through;
  for (auto& [name, slices] : unused) {
    if (!is_derived_buffer(name)) pass_through.push_back({std::move(slices)});
  }
  std::set<std::string> buffers;
  for (const auto& [name, size] : architecture.buffer_sizes()) {
    for (const std::string& stored_name : stored_names_of(name, architecture))
      buffers.insert(stored_name);
  }
  std::vector<std::string> idle;
  for (const PassThroughTensor& tensor : pass_through) {
    if (!buffers.contains(tensor.entry().name)) idle.push_back(tensor.entry().name);
  }
  if (!idle.empty()) {
    log.note(formatted("{} has {} {}, such as {}; an export of the full model keeps them unchanged",
                       origin.string(), counted(std::ssize(idle), "tensor"),
                       architecture.names.multimodal ? "outside its language model"
                                                     : "that config.json gives no place",
                       idle[0]));
  }
  return {TensorStore(std::move(matched)), std::move(tensors), std::move(pass_through)};
}

ExportedTensor as_transformers_saves(const TensorSpec& tensor, const Architecture& architecture) {
  ExportedTensor form{tensor.name, tensor.shape, tensor.name};
  const auto& [own, saved] = architecture.names.saved_as;
  if (const size_t at = tensor.name.find(own); at != std::string::npos)
    form.stored_name.replace(at, own.size(), saved);
  if (architecture.names.saves_each_expert)
    form.stored_parts = parts_of(form.stored_name, tensor.shape, architecture);
  return form;
}

ShapeByName shapes_in(const std::vector<ExportedTensor>& tensors) {
  return [&tensors](const std::string& name) {
    const auto found = std::ranges::find(tensors, name, &ExportedTensor::name);
    return found != tensors.end() ? found->shape : Shape();
  };
}

void follow_layout_of_experts(Architecture& architecture, const ShapeByName& shape_of) {
  if (!architecture.names.experts_may_be_transposed) return;
  for (const TensorSpec& tensor : tensors_of(build_language_model(architecture))) {
    const Shape& own = tensor.shape;
    if (!is_expert_tensor(tensor.name) || own[1] == own[2]) continue;
    for (const std::string& name : stored_names_of(tensor.name, architecture)) {
      if (shape_of(name) == Shape{own[0], own[2], own[1]})
        return architecture.set_layout_of_experts(WeightLayout::kInOut);
    }
  }
}

void read_buffers(Architecture& architecture, const std::vector<PassThroughTensor>& tensors,
                  const Path& origin) {
  for (const auto& [name, size] : architecture.buffer_sizes()) {
    const std::vector<std::string> names = stored_names_of(name, architecture);
    const auto found = std::ranges::find_if(tensors, [&](const PassThroughTensor& tensor) {
      return std::ranges::count(names, tensor.entry().name) > 0;
    });
    SlicesByName stored;
    const std::string stored_name = found != tensors.end() ? found->entry().name : name;
    if (found != tensors.end()) stored[stored_name] = found->slices;
    std::vector<float>& values = architecture.buffers[name] = std::vector<float>(size);
    TensorStore(take_slices(stored, {stored_name, DType::kFp32, {size}}, origin))
        .read(Slice::whole(stored_name, {size}), DType::kFp32, values.data());
  }
}

std::vector<PassThroughTensor> initial_buffers(const Architecture& architecture) {
  std::vector<PassThroughTensor> tensors;
  for (const auto& [name, size] : architecture.buffer_sizes()) {
    const StoredSlice zeros{
        .slice =
            Slice::whole(as_transformers_saves({name, {size}}, architecture).stored_name, {size}),
        .expand = [](Range elements, void* target) {
          std::fill_n(static_cast<float*>(target), elements.size(), 0);
        }};
    tensors.push_back({{zeros}});
  }
  return tensors;
}

std::string fingerprint_of(const PretrainedWeights& weights) {
  std::array<float, 256> sample{};
  Checksum checksum;
  for (const ExportedTensor& tensor : weights.tensors) {
    const Slice whole = Slice::whole(tensor.name, tensor.shape);
    const int64_t count = std::min(whole.size(), std::ssize(sample));
    weights.store.read(whole.subslice(Range{0, count}.shifted((whole.size() - count) / 2)),
                       DType::kFp32, sample.data());
    checksum.add(sample.data(), count * sizeof(float));
  }
  return checksum.hex();
}

}  // namespace zerotrain
