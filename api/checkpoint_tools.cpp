// The commands that read a checkpoint. They run in one process, with no GPU.
#include "checkpoint/checkpoint.h"
#include "checkpoint/checkpoint_folder.h"
#include "checkpoint/deepspeed_import.h"
#include "checkpoint/hub.h"
#include "checkpoint/stored_model.h"
#include "zerotrain/commands.h"

namespace zerotrain {
namespace {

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
  std::optional<Adapter> adapter;  // to merge
  WeightLayout layout = WeightLayout::kOutIn;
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
  const bool is_adapter = exists(request.checkpoint / kAdapterConfig);
  const Path folder = is_adapter ? request.checkpoint : find_checkpoint(request.checkpoint);
  const bool needs_base = is_adapter || Checkpoint(folder).manifest().needs_base();
  const auto locate = [&](const std::string& name) { return locate_model(name, {}, log); };
  StoredModel stored = open_stored_model(folder, {locate, request.model}, log);
  ModelDescription model{stored.weights->tensors, read_companion_files(stored.folder)};
  if (request.model && !needs_base) {
    const Path other = locate_model(*request.model, {.weights = false}, log);
    check_fits(model.tensors, other);
    model.files = read_companion_files(other);
  }
  if (!request.adapter_only || !stored.adapter) {
    return {std::move(model), std::move(stored.weights->store), std::move(stored.adapter),
            stored.architecture.weight_layout};
  }
  const LoraOptions& lora = stored.adapter->options;
  describe_adapter(model, tensors_of(build_language_model(stored.architecture, {}, {.lora = lora})),
                   lora, stored.architecture, stored.base_name);
  return {adapter_alone(std::move(model)), std::move(stored.adapter->store)};
}

}  // namespace

void consolidate(const Consolidation& request, Log& log) {
  const int64_t shard_bytes = parse_bytes(request.max_shard_size, "--max-shard-size");
  const std::optional<DType> dtype = parse_dtype(request.dtype.value_or(""));
  if (request.dtype && !dtype)
    throw InputError("--dtype is {}; use bf16, fp16 or fp32", *request.dtype);
  const Path output = checked_model_folder(request.output, request.overwrite);
  const std::optional<Path> shards = find_deepspeed_checkpoint(request.checkpoint);
  Source source = shards ? open_deepspeed(*shards, request, log) : open_own(request, log);
  if (request.adapter_only && !source.model.files.contains(kAdapterConfig))
    throw InputError("{} has no adapter; leave out --adapter-only", request.checkpoint.string());
  if (dtype) source.model.set_dtype(*dtype);
  write_model(source.model,
              source.adapter ? merged_weights(source.weights, *source.adapter, source.layout)
                             : source.weights.source(),
              output, shard_bytes);
}

std::string inspect(const Path& checkpoint, bool verify) {
  const Checkpoint found(find_checkpoint(checkpoint));
  verify ? found.verify() : found.check_files();
  const Manifest& manifest = found.manifest();
  int64_t parameters = 0;
  int64_t frozen = 0;
  for (const ExportedTensor& tensor : manifest.tensors)
    (tensor.frozen ? frozen : parameters) += element_count(tensor.shape);
  int64_t bytes = 0;
  for (const FileRecord& file : manifest.files) bytes += file.bytes;
  return indented(
      {{"path", found.folder().string()},
       {"version", kCheckpointVersion},
       {"step", manifest.engine.step},
       {"updates", manifest.engine.updates},
       {"loss_scale", manifest.engine.loss_scaler.scale},
       {"epoch", manifest.data.position.epoch},
       {"sample", manifest.data.position.sample},
       {"samples", manifest.data.samples},
       {"seed", manifest.data.seed},
       {"ranks", manifest.ranks},
       {"tensors", std::ranges::count(manifest.tensors, false, &ExportedTensor::frozen)},
       {"parameters", parameters},
       {"frozen_parameters", frozen},
       {"base_model", manifest.base_model},
       {"files", manifest.files.size()},
       {"bytes", bytes},
       {"verified", verify}});
}

}  // namespace zerotrain
