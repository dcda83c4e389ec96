#include "checkpoint/stored_model.h"

#include "checkpoint/checkpoint.h"
#include "data/template_files.h"

namespace zerotrain {
namespace {

// Far more than any real chain of partly trained checkpoints; a loop ends here.
constexpr int kMostBases = 16;

class Opener {
 public:
  Opener(ModelLookup lookup, Log& log) : lookup_(std::move(lookup)), log_(log) {}

  StoredModel open(const std::string& name) {
    const Path folder = lookup_.locate(name);
    std::error_code ignored;
    const std::string lasting =
        is_directory(Path(name), ignored) ? canonical(folder).string() : name;
    if (Checkpoint::is_at(folder)) return open_checkpoint(Checkpoint(folder), lasting);
    if (!exists(folder / kAdapterConfig)) return open_weights(folder, lasting);
    Adapter adapter =
        read_adapter(folder / kAdapterConfig, list_tensors_in(folder / kAdapterWeights));
    // As in transformers, weights beside an adapter are its base.
    StoredModel base = has_stored_tensors(folder) && !lookup_.base
                           ? open_weights(folder, lasting)
                           : open_base(adapter.base, folder);
    return with_adapter(std::move(base), std::move(adapter), folder);
  }

 private:
  StoredModel open_weights(const Path& folder, const std::string& name) const {
    StoredModel model{name, folder, read_architecture(folder / "config.json")};
    model.weights = match_weights(list_stored_tensors(folder),
                                  tensors_of(build_language_model(model.architecture)),
                                  model.architecture, folder, log_);
    return model;
  }

  StoredModel open_base(const std::string& named, const Path& origin) {
    const std::string name = std::exchange(lookup_.base, std::nullopt).value_or(named);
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
    StoredModel base = open(name);
    if (base.adapter)
      throw InputError("the base of {} is itself an adapter, {}; consolidate that first",
                       origin.string(), name);
    return base;
  }

  static StoredModel with_adapter(StoredModel model, Adapter adapter, const Path& origin) {
    check_adapter_fits(adapter, model.architecture, origin);
    model.adapter = std::move(adapter);
    return model;
  }

  StoredModel open_checkpoint(const Checkpoint& checkpoint, const std::string& name) {
    checkpoint.verify(StateKind::kWeights, lookup_.part, lookup_.parts, lookup_.progress);
    const Manifest& manifest = checkpoint.manifest();
    const Path folder = checkpoint.model_folder();
    StoredModel model{name, folder, read_architecture(folder / "config.json"),
                      PretrainedWeights{checkpoint.open(StateKind::kWeights), manifest.tensors}};
    if (!manifest.needs_base()) return model;

    StoredModel base = open_base(manifest.base_model, checkpoint.folder());
    checkpoint.check_base(fingerprint_of(*base.weights), base.base_name);
    if (exists(folder / kAdapterConfig)) {
      return with_adapter(
          std::move(base),
          read_adapter(folder / kAdapterConfig, checkpoint.slices(StateKind::kWeights)),
          checkpoint.folder());
    }
    model.weights->store.fill_in_from(base.weights->store);
    return model;
  }

  ModelLookup lookup_;
  Log& log_;
  int bases_ = 0;
};

}  // namespace

Path checked_model_folder(const Path& folder, bool overwrite) {
  Path output = weakly_canonical(absolute(folder));
  if (!output.has_filename()) output = output.parent_path();
  if (!exists(output)) return output;
  if (!is_directory(output)) throw InputError("{} is a file; name a folder", folder.string());
  for (const auto& entry : std::filesystem::recursive_directory_iterator(output)) {
    const std::string name = entry.path().lexically_relative(output);
    if (entry.is_directory() && name == Path(kToolsTemplateFile).parent_path()) continue;
    if (std::ranges::count(companion_file_names(), name) == 0 && name != kSafetensorsIndex &&
        name != kAdapterConfig && name != kAdapterWeights &&
        !(name.starts_with("model") && name.ends_with(".safetensors"))) {
      throw InputError("{} holds {}, which is not part of a model; choose another folder",
                       folder.string(), name);
    }
  }
  if (!is_empty(output) && !overwrite) {
    throw InputError(
        "{} holds a model already. Choose another folder, or replace it with --overwrite",
        folder.string());
  }
  return output;
}

StoredModel open_stored_model(const std::string& folder_or_name, const ModelLookup& lookup,
                              Log& log) {
  return Opener(lookup, log).open(folder_or_name);
}

}  // namespace zerotrain
