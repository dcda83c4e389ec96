#include "checkpoint/pretrained/stored_model.h"

#include "checkpoint/formats/quantized_weights.h"
#include "checkpoint/formats/torch_file.h"
#include "checkpoint/pretrained/nf4_values.h"
#include "checkpoint/pretrained/vocabulary.h"
#include "checkpoint/saving/checkpoint.h"
#include "text/tokenizer/description.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {
namespace {

// Far more than any real chain of partly trained checkpoints, so only a cycle of bases reaches it.
constexpr int kMostBases = 16;

// Quantized weights take the type that transformers would dequantize them to.
std::vector<StoredSlice> dequantized_if_needed(std::vector<StoredSlice> stored,
                                               const Path& folder) {
  const Json config = read_json_object(folder / kModelConfig);
  const Json settings = config.value(kQuantizationConfig, Json());
  if (settings.is_null()) return stored;
  return with_dequantized_weights(std::move(stored), settings,
                                  dtype_stated_in(config).value_or(DType::kBf16));
}

// Files may keep a few small tensors in a finer type.
DType main_dtype(const PretrainedWeights& weights) {
  const auto size = [](const ExportedTensor& tensor) { return element_count(tensor.shape); };
  return std::ranges::max_element(weights.tensors, {}, size)->dtype;
}

bool has_extended_tokenizer(const CompanionFiles& files, int64_t vocabulary) {
  return files.find(kTokenizerFile) && size_of_tokenizer(describe_tokenizer(files)) > vocabulary;
}

// Writes the vocabulary where the language model's settings are: at the top of config.json, or in
// its text config.
void state_vocabulary(ModelDescription& model, int64_t vocabulary) {
  const Json config = parse_json(model.files.at(kModelConfig), {kModelConfig});
  Json text = config.value(kTextConfig, Json());
  for (const std::string key : {"vocab_size", "vocab_size_per_layer_input"}) {
    const auto is_stale = [&](const Json& settings, bool needed) {
      if (!settings.contains(key)) return needed;
      return key == "vocab_size" || settings[key] < vocabulary;
    };
    if (text.is_object() && is_stale(text, key == "vocab_size")) text[key] = vocabulary;
    if (is_stale(config, key == "vocab_size" && !text.is_object()))
      model.set_config(key, vocabulary);
  }
  if (text.is_object()) model.set_config(kTextConfig, text);
}

class Opener {
 public:
  Opener(ModelLookup lookup, Log& log) : lookup_(std::move(lookup)), log_(log) {}

  StoredModel open(BaseName wanted) {
    if (!lookup_.revision.empty()) wanted.revision = lookup_.revision;
    const Path folder = lookup_.locate(wanted);
    std::error_code ignored;
    StoredModel model = open_folder(folder, is_directory(Path(wanted.name), ignored)
                                                ? BaseName{canonical(folder)}
                                                : BaseName{wanted.name, folder.filename()});
    model.folders.push_back(folder);
    return model;
  }

 private:
  StoredModel open_folder(const Path& folder, const BaseName& lasting) {
    if (Checkpoint::is_at(folder)) return open_checkpoint(Checkpoint(folder), lasting);
    if (!exists(folder / kAdapterConfig)) return open_weights(folder, lasting);
    // As in transformers, weights beside an adapter are its base.
    const bool is_chosen = lookup_.base && !lookup_.same_base;
    const BaseName named = base_of_adapter(folder / kAdapterConfig);
    StoredModel model = has_stored_tensors(folder) && !lookup_.base ? open_weights(folder, lasting)
                                                                    : open_base(named, folder);
    model = with_adapter(std::move(model), folder, list_tensors_in(folder / kAdapterWeights));
    check_base_of_adapter(model, folder, is_chosen && model.base.name != named.name);
    return model;
  }

  void check_base_of_adapter(const StoredModel& model, const Path& folder, bool is_moved) const {
    const std::string& expected = model.adapter.value().trained_on.fingerprint;
    if (!model.weights || expected.empty() || expected == model.base_fingerprint) return;
    const std::string mismatch =
        formatted("{} was trained on other weights than {} has", folder.string(), model.base.name);
    if (is_moved) return log_.warning(mismatch);
    throw InputError(
        "{}. Name a copy of the adapter's own base with --model; or, to use these weights anyway, "
        "delete the fingerprint in {}",
        mismatch, (folder / kAdapterBase).string());
  }

  static StoredModel without_weights(const Path& folder, const BaseName& name) {
    return {name, folder, CompanionFiles(folder), read_architecture(folder / kModelConfig)};
  }

  void verify_pickles(const std::vector<StoredSlice>& stored) const {
    std::set<Path> files;
    for (const StoredSlice& tensor : stored) files.insert(tensor.file->path());
    for (const Path& file : files) {
      if (file.extension() == ".bin")
        TorchFile(file).verify_all(lookup_.part, lookup_.parts, lookup_.progress);
    }
  }

  StoredModel open_weights(const Path& folder, const BaseName& name) const {
    StoredModel model = without_weights(folder, name);
    if (!lookup_.weights) return model;
    std::vector<StoredSlice> stored = list_stored_tensors(folder);
    verify_pickles(stored);
    stored = dequantized_if_needed(std::move(stored), folder);
    if (model.architecture.tied_head && !lookup_.keep_tied &&
        has_distinct_head(stored, model.architecture)) {
      log_.note(formatted("{} has a head that differs from its embedding, so they are not tied",
                          folder.string()));
      model.untie();
    }
    model.take_weights(std::move(stored), folder, log_);
    model.base_fingerprint = fingerprint_of(*model.weights);
    return model;
  }

  StoredModel open_base(const BaseName& named, const Path& origin) {
    const std::string name = std::exchange(lookup_.base, std::nullopt).value_or(named.name);
    std::error_code ignored;
    if (name.empty() || (Path(name).is_absolute() && !exists(Path(name), ignored))) {
      throw InputError(
          "{} holds only what was trained, and its base model \"{}\" is not there; name it with "
          "--model, and give an adapter as --adapter",
          origin.string(), name);
    }
    if (++bases_ > kMostBases)
      throw InputError("{} is its own base model; name the right one with --model",
                       origin.string());
    StoredModel base = open({name, name == named.name ? named.revision : ""});
    if (base.adapter)
      throw InputError("the base of {} is itself an adapter, {}; consolidate that first",
                       origin.string(), name);
    return base;
  }

  static StoredModel with_adapter(StoredModel model, const Path& folder,
                                  std::vector<StoredSlice> tensors) {
    model.files.overlay(folder);
    const int64_t vocabulary = model.architecture.vocabulary;
    if (const int64_t needed =
            vocabulary_of_adapter(folder / kAdapterConfig, tensors, model.architecture);
        needed > vocabulary && needed <= vocabulary + kMostNewTokens &&
        (was_resized(tensors) || has_extended_tokenizer(model.files, vocabulary)))
      grow_vocabulary(model, {vocabulary, needed});
    model.adapter = read_adapter(folder / kAdapterConfig, std::move(tensors), model.architecture);
    if (unties(model.adapter->options, model.architecture)) model.untie();
    take_tables_of_adapter(model);
    return model;
  }

  StoredModel open_checkpoint(const Checkpoint& checkpoint, const BaseName& name) {
    const Path folder = checkpoint.model_folder();
    if (!lookup_.weights) return without_weights(folder, name);
    checkpoint.verify(StateKind::kWeights, lookup_.part, lookup_.parts, lookup_.progress);
    const Manifest& manifest = checkpoint.manifest();
    StoredModel model = without_weights(folder, name);
    PretrainedWeights weights{checkpoint.open(StateKind::kWeights), manifest.tensors};
    if (manifest.needs_base()) {
      lookup_.keep_tied = model.architecture.tied_head;
      StoredModel base =
          open_base({manifest.base_model, manifest.base_revision}, checkpoint.folder());
      checkpoint.check_base(base.base_fingerprint, base.base.name);
      if (exists(folder / kAdapterConfig))
        return with_adapter(std::move(base), folder, checkpoint.slices(StateKind::kWeights));
      if (const Range more{base.architecture.vocabulary, model.architecture.vocabulary};
          !more.empty())
        grow_vocabulary(base, more);
      weights.store.fill_in_from(
          with_nf4_values(base.weights.value().store, tensors_in_nf4(manifest.tensors)));
      weights.pass_through = base.weights.value().pass_through;
      model.folders = base.folders;
    } else if (std::ranges::count(manifest.files, kPassThroughFile, &FileRecord::name) > 0) {
      for (StoredSlice& tensor : list_tensors_in(checkpoint.folder() / kPassThroughFile))
        weights.pass_through.push_back({{std::move(tensor)}});
    }
    follow_layout_of_experts(model.architecture, shapes_in(manifest.tensors));
    read_buffers(model.architecture, weights.pass_through, checkpoint.folder());
    model.trained_from = manifest.base_fingerprint;
    model.base_fingerprint = fingerprint_of(weights);
    model.weights = std::move(weights);
    return model;
  }

  ModelLookup lookup_;
  Log& log_;
  int bases_ = 0;
};

// Other trainers change an adapter's end token in its tokenizer alone.
std::optional<int32_t> end_token_of_adapter(const StoredModel& model) {
  const CompanionFiles base(model.base_folder);
  const auto end_in = [](const CompanionFiles& files) {
    const Json token = files.tokenizer_settings().value("eos_token", Json());
    return token.contains("content") ? token["content"] : token;
  };
  if (!model.adapter || !model.files.find(kTokenizerFile) || end_in(model.files) == end_in(base))
    return std::nullopt;
  return Tokenizer::from_files(model.files).eos_id();
}

}  // namespace

// A config that states no type is older than that key, and most models of that time are in fp32.
// Quantised models are newer, and have their other tensors in bf16.
DType StoredModel::dtype() const {
  const Json config = read_json_object(files.find(kModelConfig).value());
  const std::optional<DType> stated = dtype_stated_in(config);
  const DType usual = config.contains("quantization_config") ? DType::kBf16 : DType::kFp32;
  DType own = weights ? main_dtype(*weights) : stated.value_or(usual);
  if (stated && is_coarser(own, *stated)) own = *stated;
  return computed_in && is_coarser(*computed_in, own) ? *computed_in : own;
}

void StoredModel::take_weights(std::vector<StoredSlice> stored, const Path& origin, Log& log) {
  std::map<std::string, Shape> shapes;
  for (const StoredSlice& tensor : stored)
    shapes.try_emplace(tensor.slice.tensor, tensor.slice.shape);
  follow_layout_of_experts(architecture, [&](const std::string& name) { return shapes[name]; });
  weights = match_weights(std::move(stored), tensors_of(build_language_model(architecture)),
                          architecture, origin, log);
  read_buffers(architecture, weights->pass_through, origin);
}

void StoredModel::untie() {
  architecture.tied_head = false;
  untied = true;
  if (!weights) return;
  const std::string head = architecture.names.head + ".weight";
  const auto embedding = std::ranges::find(
      weights->tensors, architecture.names.embedding + ".weight", &ExportedTensor::name);
  weights->store.alias(embedding->name, head);
  if (embedding->stored_name == head) embedding->stored_name = embedding->name;
  weights->tensors.push_back({head, embedding->shape, head, embedding->dtype});
}

ModelDescription StoredModel::describe() const {
  ModelDescription model{.files = read_companion_files(files)};
  if (weights) {
    std::tie(model.tensors, model.pass_through) = std::tie(weights->tensors, weights->pass_through);
    // Otherwise transformers would round the weights to nearest as it loads them, and lose small
    // changes.
    if (const auto stated = model.stated_dtype();
        stated && is_coarser(*stated, main_dtype(*weights)))
      model.state_dtype(main_dtype(*weights));
  } else {
    model.pass_through = initial_buffers(architecture);
  }
  for (const auto& [key, value] : architecture.implied_settings) model.set_config(key, value);
  model.remove_from_config(kQuantizationConfig);
  if (grown) state_vocabulary(model, architecture.vocabulary);
  if (untied) model.set_config("tie_word_embeddings", false);
  if (const std::optional<int32_t> end = end_token_of_adapter(*this)) model.add_stop_token(*end);
  return model;
}

bool StoredModel::read(const Slice& slice, const TokenRowIds& token_rows, DType dtype,
                       void* target) const {
  if (!weights) return false;
  for (const TensorStore* store : {adapter ? &adapter->store : nullptr, &weights->store}) {
    if (store == nullptr || store->find(slice.tensor) == nullptr) continue;
    store->read(slice, dtype, target);
    return true;
  }
  const std::optional<std::string> table = module_of_token_rows(slice.tensor);
  if (!table) return false;
  const std::vector<int64_t>& ids = token_rows.at(*table);
  const int64_t hidden_size = architecture.hidden_size;
  const Slice whole = Slice::whole(*table + ".weight", {architecture.vocabulary, hidden_size});
  for (int64_t row = 0; row < std::ssize(ids); ++row) {
    const Range wanted = slice.range.intersect({row * hidden_size, (row + 1) * hidden_size});
    if (wanted.empty()) continue;
    weights->store.read(
        whole.subslice(wanted.shifted((ids[row] - row) * hidden_size)), dtype,
        static_cast<std::byte*>(target) + (wanted.begin - slice.range.begin) * size_of(dtype));
  }
  return true;
}

StoredModel open_stored_model(const std::string& folder_or_name, const ModelLookup& lookup,
                              Log& log) {
  return Opener(lookup, log).open({folder_or_name});
}

}  // namespace zerotrain
