#include "checkpoint/pretrained/model_description.h"

#include "models/spec/architecture.h"
#include "text/tokenizer/description.h"

namespace zerotrain {
namespace {

Json parsed(const ModelFiles& files, const char* name) {
  return files.contains(name) ? parse_json(files.at(name), {name}) : Json::object();
}

// Looks `key` up at the top of the config, or else in a multimodal checkpoint's text config.
Json of_language_model(const Json& config, const char* key) {
  const Json own = config.value(key, Json());
  const Json text = config.value(kTextConfig, Json());
  return own.is_null() && text.is_object() ? text.value(key, Json()) : own;
}

}  // namespace

std::vector<TensorEntry> ExportedTensor::entries() const {
  if (stored_parts.empty()) return {{stored_name, dtype, shape}};
  const int64_t rows = element_count(shape) / shape.back() / std::ssize(stored_parts);
  std::vector<TensorEntry> parts;
  parts.reserve(stored_parts.size());
  for (const std::string& part : stored_parts) parts.push_back({part, dtype, {rows, shape.back()}});
  return parts;
}

TensorEntry PassThroughTensor::entry() const {
  const StoredSlice& any = slices.front();
  return {any.slice.tensor, any.foreign ? std::nullopt : std::optional(any.dtype), any.slice.shape,
          0, any.foreign.value_or(ForeignType())};
}

void PassThroughTensor::copy_to(const std::function<void(const void*, int64_t)>& sink) const {
  constexpr int64_t kChunkBytes = int64_t{1} << 21;
  const TensorEntry whole = entry();
  const TensorStore store(slices);
  std::vector<std::byte> chunk;
  for (int64_t done = 0; done < whole.bytes(); done += kChunkBytes) {
    chunk.resize(std::min(whole.bytes() - done, kChunkBytes));
    if (whole.dtype) {
      const int64_t element = size_of(*whole.dtype);
      const Range elements{done / element, (done + std::ssize(chunk)) / element};
      store.read(Slice::whole(whole.name, whole.shape).subslice(elements), *whole.dtype,
                 chunk.data());
    } else {
      slices[0].file->read_at(slices[0].offset + done, chunk.data(), std::ssize(chunk));
    }
    sink(chunk.data(), std::ssize(chunk));
  }
}

ModelFiles read_companion_files(const CompanionFiles& files) {
  ModelFiles contents = files_with_new_tokens(files);
  for (const auto& [name, path] : files.all()) {
    // tekken.json cannot take new tokens, and transformers would prefer it to the file that has
    // them.
    if (contents.contains(name) || (name == kTekkenFile && !files.new_tokens.empty())) continue;
    contents[name] =
        name.ends_with(".json") ? read_text_file(path) : File::open_for_reading(path).read_rest();
  }
  return contents;
}

int64_t ModelDescription::stored_bytes(std::optional<int64_t> bytes_each) const {
  constexpr int64_t kAllowance = 4096;  // for a file's last block, or a tensor's entries in headers
  constexpr int64_t kNameBytes = 256;
  int64_t bytes = 8 * kAllowance;
  for (const auto& [name, contents] : files) bytes += std::ssize(contents) + kAllowance;
  for (const ExportedTensor& tensor : tensors) {
    if (bytes_each && tensor.frozen) continue;
    bytes += element_count(tensor.shape) * bytes_each.value_or(size_of(tensor.dtype)) + kAllowance +
             kNameBytes * std::ssize(tensor.stored_parts);
  }
  if (bytes_each && std::ranges::any_of(tensors, &ExportedTensor::frozen)) return bytes;
  for (const PassThroughTensor& tensor : pass_through) bytes += tensor.entry().bytes();
  return bytes;
}

void ModelDescription::set_config(const std::string& key, const Json& value) {
  if (!files.contains(kModelConfig)) return;
  Json config = parsed(files, kModelConfig);
  if (config[key] == value) return;
  config[key] = value;
  files[kModelConfig] = config.dump(2) + "\n";
}

void ModelDescription::remove_from_config(const std::string& key) {
  Json config = parsed(files, kModelConfig);
  if (config.erase(key) > 0) files[kModelConfig] = config.dump(2) + "\n";
}

std::optional<DType> dtype_stated_in(const Json& config) {
  const auto stated = [&](const char* key) {
    return parse_dtype(as_typed(config.value(key, Json())));
  };
  if (stated("dtype")) return stated("dtype");
  const Json text = config.value(kTextConfig, Json());
  return stated("torch_dtype") || !text.is_object() ? stated("torch_dtype") : dtype_stated_in(text);
}

std::optional<DType> ModelDescription::stated_dtype() const {
  return dtype_stated_in(parsed(files, kModelConfig));
}

// transformers 5 renamed the key torch_dtype to dtype.
void ModelDescription::state_dtype(DType dtype) {
  const Json config = parsed(files, kModelConfig);
  Json text = config.value(kTextConfig, Json());
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) set_config(key, torch_name_of(dtype));
    if (text.contains(key)) text[key] = torch_name_of(dtype);
  }
  if (!config.contains("dtype")) set_config("torch_dtype", torch_name_of(dtype));
  if (!text.is_object()) return;
  // When the language model is loaded alone, its type comes from the text config.
  if (!text.contains("torch_dtype")) text["dtype"] = torch_name_of(dtype);
  set_config(kTextConfig, text);
}

void ModelDescription::set_dtype(DType dtype) {
  for (ExportedTensor& tensor : tensors) tensor.dtype = dtype;
  state_dtype(dtype);
}

// Where the config states no type, transformers takes that of one of the tensors.
void ModelDescription::keep_precision(DType dtype) {
  const auto is_coarse = [&](const ExportedTensor& tensor) {
    return is_coarser(tensor.dtype, dtype);
  };
  const std::optional<DType> stated = stated_dtype();
  if (stated ? is_coarser(*stated, dtype) : std::ranges::any_of(tensors, is_coarse))
    state_dtype(dtype);
  for (ExportedTensor& tensor : tensors) {
    if (!tensor.frozen && is_coarse(tensor)) tensor.dtype = dtype;
  }
}

void ModelDescription::untie_language_model() {
  constexpr const char* kTied = "tie_word_embeddings";
  const Json config = parsed(files, kModelConfig);
  Json text = config.value(kTextConfig, Json());
  if (!text.is_object() || config.value(kTied, Json()) != false) return;
  text[kTied] = false;
  set_config(kTextConfig, text);
}

void ModelDescription::extend_context(int64_t length) {
  constexpr const char* kContext = "max_position_embeddings";
  const Json config = parsed(files, kModelConfig);
  const bool is_multimodal = config.value(kTextConfig, Json()).is_object();
  Json own = is_multimodal ? config[kTextConfig] : config;
  if (!own.contains(kContext) || own[kContext] >= length) return;
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    // If the RoPE settings lack the factor or the original length, they are derived from the
    // context length, which therefore must not change.
    const Json rope = own.value(key, Json());
    const Json type =
        rope.is_object() ? rope.value("rope_type", rope.value("type", Json())) : Json();
    if ((type == "yarn" || type == "llama3") &&
        !(rope.contains("factor") && rope.contains("original_max_position_embeddings")))
      return;
  }
  own[kContext] = length;
  is_multimodal ? set_config(kTextConfig, own) : set_config(kContext, length);
}

std::vector<int32_t> ModelDescription::stop_ids() const {
  return reading_json(kGenerationConfig, [&] {
    const Json of_model = of_language_model(parsed(files, kModelConfig), "eos_token_id");
    const Json ids = parsed(files, kGenerationConfig).value("eos_token_id", of_model);
    return std::vector<int32_t>(ids.begin(), ids.end());
  });
}

void ModelDescription::add_stop_token(int32_t id) {
  std::vector<int32_t> ids = stop_ids();
  if (std::ranges::count(ids, id) > 0) return;
  ids.insert(ids.begin(), id);
  Json settings = parsed(files, kGenerationConfig);
  // Once a generation config exists, transformers does not look for these ids in config.json.
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    const Json own = of_language_model(parsed(files, kModelConfig), key);
    if (!files.contains(kGenerationConfig) && !own.is_null()) settings[key] = own;
  }
  settings["eos_token_id"] = ids;
  settings.erase("_from_model_config");  // or transformers may take config.json's instead
  files[kGenerationConfig] = settings.dump(2) + "\n";
}

}  // namespace zerotrain
