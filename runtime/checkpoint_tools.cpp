#include "runtime/checkpoint_tools.h"

#include "checkpoint/checkpoint.h"
#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/deepspeed_import.h"
#include "checkpoint/hub.h"
#include "checkpoint/pretrained.h"

namespace zerotrain {
namespace {

// The folder is replaced as a whole, so it may hold nothing but a model's own files.
Path checked_output(const Consolidation& request) {
  Path output = weakly_canonical(absolute(request.output));
  if (!output.has_filename()) output = output.parent_path();
  if (!exists(output)) return output;
  if (!is_directory(output))
    throw InputError("{} is a file; name a folder", request.output.string());
  for (const auto& entry : std::filesystem::directory_iterator(output)) {
    const std::string name = entry.path().filename();
    if (std::ranges::count(companion_file_names(), name) == 0 && name != kSafetensorsIndex &&
        !(name.starts_with("model") && name.ends_with(".safetensors"))) {
      throw InputError("{} holds {}, which is not part of a model; choose another folder",
                       request.output.string(), name);
    }
  }
  if (!is_empty(output) && !request.overwrite) {
    throw InputError(
        "{} holds a model already. Choose another folder, or replace it with --overwrite",
        request.output.string());
  }
  return output;
}

void check_fits(const std::vector<ExportedTensor>& tensors, const Path& model_folder) {
  const std::vector<TensorSpec> needed =
      tensors_of(build_language_model(read_architecture(model_folder / "config.json")));
  if (!std::ranges::equal(tensors, needed, [](const auto& a, const auto& b) {
        return a.name == b.name && a.shape == b.shape;
      })) {
    throw InputError("the checkpoint is of another model than {}; leave out --model",
                     model_folder.string());
  }
}

struct Source {
  ModelDescription model;
  TensorStore weights;
};

// The Hugging Face Trainer saves config.json beside DeepSpeed's "latest".
Path model_folder_for(const Path& shards, const Consolidation& request, Log& log) {
  if (request.model) return locate_model(*request.model, {.weights = false}, log);
  Path beside = canonical(shards).parent_path();
  if (exists(beside / "config.json")) return beside;
  throw InputError(
      "{} is a DeepSpeed checkpoint, which has no config.json; name the model that it was trained "
      "from with --model",
      shards.string());
}

Source open_deepspeed(const Path& shards, const Consolidation& request, Log& log) {
  const Path folder = model_folder_for(shards, request, log);
  const Architecture architecture = read_architecture(folder / "config.json");
  auto [weights, tensors] =
      match_weights(list_deepspeed_weights(shards, architecture),
                    tensors_of(build_language_model(architecture)), architecture, shards, log);
  ModelDescription model{std::move(tensors), read_companion_files(folder)};
  model.set_dtype(DType::kFp32);
  return {std::move(model), std::move(weights)};
}

Source open_own(const Consolidation& request, Log& log) {
  const Checkpoint checkpoint(find_checkpoint(request.checkpoint));
  checkpoint.verify(StateKind::kWeights);
  ModelDescription model = checkpoint.describe_model();
  if (request.model) {
    const Path folder = locate_model(*request.model, {.weights = false}, log);
    check_fits(model.tensors, folder);
    model.files = read_companion_files(folder);
  }
  return {std::move(model), checkpoint.open(StateKind::kWeights)};
}

}  // namespace

void consolidate(const Consolidation& request, Log& log) {
  const Path output = checked_output(request);
  const std::optional<Path> shards = find_deepspeed_checkpoint(request.checkpoint);
  Source source = shards ? open_deepspeed(*shards, request, log) : open_own(request, log);
  if (request.dtype) source.model.set_dtype(*request.dtype);
  write_model(source.model, source.weights, output, request.shard_bytes);
}

Json inspect_checkpoint(const Path& path, bool verify) {
  const Checkpoint checkpoint(find_checkpoint(path));
  verify ? checkpoint.verify() : checkpoint.check_files();
  const Manifest& manifest = checkpoint.manifest();
  int64_t parameters = 0;
  for (const ExportedTensor& tensor : manifest.tensors) parameters += element_count(tensor.shape);
  int64_t bytes = 0;
  for (const FileRecord& file : manifest.files) bytes += file.bytes;
  return {{"path", checkpoint.folder().string()},
          {"version", kCheckpointVersion},
          {"step", manifest.engine.step},
          {"updates", manifest.engine.updates},
          {"loss_scale", manifest.engine.loss_scaler.scale},
          {"epoch", manifest.data.position.epoch},
          {"sample", manifest.data.position.sample},
          {"samples", manifest.data.samples},
          {"seed", manifest.data.seed},
          {"ranks", manifest.ranks},
          {"tensors", manifest.tensors.size()},
          {"parameters", parameters},
          {"files", manifest.files.size()},
          {"bytes", bytes},
          {"verified", verify}};
}

}  // namespace zerotrain
