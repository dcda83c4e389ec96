// The commands that read a checkpoint. They run in one process, with no GPU.
#include "checkpoint/export/merge.h"
#include "checkpoint/export/serving.h"
#include "checkpoint/formats/deepspeed_import.h"
#include "checkpoint/pretrained/locate_model.h"
#include "checkpoint/saving/checkpoint.h"
#include "checkpoint/saving/checkpoint_folder.h"
#include "runtime/output/output_folder.h"
#include "zerotrain/commands.h"

namespace zerotrain {
namespace {

void check_fits(const std::vector<ExportedTensor>& tensors, const Path& model_folder) {
  Architecture architecture = read_architecture(model_folder / kModelConfig);
  follow_layout_of_experts(architecture, shapes_in(tensors));
  const std::vector<TensorSpec> needed = tensors_of(build_language_model(architecture));
  if (!std::ranges::equal(tensors, needed, [](const auto& a, const auto& b) {
        return a.name == b.name && a.shape == b.shape;
      })) {
    throw InputError("the checkpoint is of another model than {}; leave out --model",
                     model_folder.string());
  }
}

struct Source {
  ModelDescription model;
  StoredModel stored;
};

// The Hugging Face Trainer saves config.json beside DeepSpeed's "latest".
Path model_folder_for(const Path& shards, const Consolidation& request, Log& log) {
  if (request.model)
    return locate_model(*request.model, {.weights = false, .revision = request.revision}, log);
  Path beside = canonical(shards).parent_path();
  if (exists(beside / "config.json")) return beside;
  throw InputError(
      "{} is a DeepSpeed checkpoint, which has no config.json; name the model that it was trained "
      "from with --model",
      shards.string());
}

Source open_deepspeed(const Path& shards, const Consolidation& request, Log& log) {
  const Path folder = model_folder_for(shards, request, log);
  const Architecture architecture = read_architecture(folder / kModelConfig);
  StoredModel stored{.files = CompanionFiles(folder), .architecture = architecture};
  const DeepSpeedTensors tensors{DeepSpeedFiles(shards)};
  std::vector<StoredSlice> weights = tensors.master_weights(architecture);
  std::ranges::move(tensors.untrained(architecture), std::back_inserter(weights));
  stored.take_weights(std::move(weights), shards, log);
  stored.folders = {shards, folder};
  ModelDescription model = stored.describe();
  model.set_dtype(DType::kFp32);
  return {std::move(model), std::move(stored)};
}

void describe_as_trained(Source& source, const Manifest& manifest, const Consolidation& request,
                         Log& log) {
  ModelDescription& model = source.model;
  if (request.model && !manifest.needs_base()) {
    const Path other =
        locate_model(*request.model, {.weights = false, .revision = request.revision}, log);
    check_fits(model.tensors, other);
    source.stored.folders.push_back(other);
    const std::optional<DType> dtype = model.stated_dtype();
    model.files = read_companion_files(CompanionFiles(other));
    if (dtype) model.state_dtype(*dtype);
  }
  if (manifest.engine.dtype) return;
  // The checkpoint records no compute dtype, and its run may have computed in the precision of its
  // master weights.
  const auto trained = std::ranges::find(model.tensors, false, &ExportedTensor::frozen);
  if (trained != model.tensors.end())
    model.keep_precision(source.stored.weights.value().store.find(trained->name)->dtype);
}

// A run without --save-steps ends with no checkpoint, but may have one from a stop.
void warn_of_later_export(const Path& run, int64_t step, Log& log) {
  for (const Path& place : {OutputFolder::model_in(run), OutputFolder::adapter_in(run)}) {
    const std::string history = ModelFolder(place).history().value_or("");
    if (const auto exported = parse_count(history.substr(0, history.find(' '))); exported > step) {
      log.warning(formatted("the newest checkpoint is from step {}, and {} is from step {}", step,
                            place.string(), *exported));
    }
  }
}

// If `named` is a run's folder, this returns the checkpoint that the run itself would export.
Path checkpoint_to_export(const Path& named, Log& log) {
  const Path newest = find_checkpoint(named);
  if (newest == named) return newest;
  const Checkpoint checkpoint(newest);
  warn_of_later_export(named, checkpoint.manifest().engine.step, log);
  const std::optional<ValidationProgress>& held_out = checkpoint.manifest().data.validation;
  if (!held_out || !held_out->keeps_best || held_out->best_step == 0) return newest;
  const Path best = checkpoint_path(
      held_out->best_folder.empty() ? newest.parent_path() : Path(held_out->best_folder),
      held_out->best_step);
  if (!Checkpoint::is_at(best)) {
    throw InputError(
        "step {} had the run's lowest held-out loss, but {} is not there. Name another checkpoint, "
        "such as {}",
        held_out->best_step, best.string(), newest.string());
  }
  log.note(formatted("step {} has the lowest held-out loss, {:.4f}, and is the one written",
                     held_out->best_step, held_out->best_loss));
  return best;
}

Source open_own(const Consolidation& request, Log& log) {
  const bool is_adapter = exists(request.checkpoint / kAdapterConfig);
  const Path folder =
      is_adapter ? request.checkpoint : checkpoint_to_export(request.checkpoint, log);
  const auto locate = [&](const BaseName& base) {
    return locate_model(base.name, {.revision = base.revision}, log);
  };
  const ModelLookup lookup{
      .locate = locate, .base = request.model, .revision = request.revision, .same_base = true};
  Source source{.stored = open_stored_model(folder, lookup, log)};
  source.model = source.stored.describe();
  if (!source.stored.adapter)
    describe_as_trained(source, Checkpoint(folder).manifest(), request, log);
  return source;
}

// Returns the weights to export. A source with an adapter gives the merged model; under
// --adapter-only it gives the adapter alone, and `source.model` is changed to describe that.
SliceSource weights_of(Source& source, const Consolidation& request, Log& log) {
  const StoredModel& stored = source.stored;
  if (!stored.adapter) {
    if (!request.adapter_only) return stored.weights.value().store.source();
    throw InputError("{} has no adapter; leave out --adapter-only", request.checkpoint.string());
  }
  if (!request.adapter_only) {
    if (stored.adapter->trained_on.nf4)
      log.note("the adapter is merged into the NF4 values of its base, which it was trained on");
    if (!request.dtype) choose_merged_precision(source.model, stored, log);
    return merged_weights(stored);
  }
  if (!stored.adapter->tables.empty())
    throw InputError("{} is an adapter already; leave out --adapter-only",
                     request.checkpoint.string());
  const LoraOptions& lora = stored.adapter->options;
  describe_adapter(
      source.model, tensors_of(build_language_model(stored.architecture, {}, {.lora = lora})), lora,
      stored.architecture, stored.base, {stored.base_fingerprint, stored.adapter->trained_on.nf4});
  source.model = adapter_alone(std::move(source.model));
  return stored.adapter->store.source();
}

}  // namespace

void consolidate(const Consolidation& request, Log& log) {
  const int64_t shard_bytes = parse_bytes(request.max_shard_size, "--max-shard-size");
  const std::optional<DType> dtype = parse_dtype(request.dtype.value_or(""));
  if (request.dtype && !dtype)
    throw InputError("--dtype is {}; use bf16, fp16 or fp32", *request.dtype);
  refuse_gguf(request.output);
  const ModelFolder output(request.output);
  const std::optional<File> lock = OutputFolder::claim_for_a_model(request.output);
  const std::optional<Path> shards = find_deepspeed_checkpoint(request.checkpoint);
  Source source = shards ? open_deepspeed(*shards, request, log) : open_own(request, log);
  Inputs inputs;
  for (const Path& folder : source.stored.folders)
    inputs.add(folder, "its source or that source's base model");
  const SliceSource weights = weights_of(source, request, log);
  source.model.untie_language_model();
  output.check_replacement(source.model, inputs);
  if (!output.is_empty() && !request.overwrite) {
    throw InputError(
        "{} holds {} with --overwrite", request.output.string(),
        output.holds_own_model()
            ? "a model already. Choose another folder, or replace it"
            : "files that are not part of a model. Choose another folder, or write beside them");
  }
  if (dtype) source.model.set_dtype(*dtype);
  write_model(source.model, weights, request.output, shard_bytes);
  advise_on_serving(source.model, request.output, log);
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
