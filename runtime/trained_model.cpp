#include "runtime/trained_model.h"

#include "runtime/engine_config.h"
#include "runtime/flags.h"
#include "runtime/tensor_probes.h"

namespace zerotrain {
namespace {

// As it will be stored: a finite value may overflow fp16.
void check_finite(const Slice& slice, DType dtype, const void* values, DType stored) {
  const at::Tensor exported =
      host_view(const_cast<void*>(values), slice.size(), dtype).to(scalar_type(stored));
  if (all_finite(exported.data_ptr(), slice.size(), stored)) return;
  throw DivergenceError(
      "the weights of {} are not finite in {}, so no model was written. Lower the learning rate, "
      "or check the model that training started from",
      slice.tensor, name_of(stored));
}

void write_shards(ModelWriter& writer, const ModelDescription& exported, const Setup& setup,
                  EngineCore& engine, Job& job) {
  if (job.rank() == 0) writer.create();
  job.barrier();
  const TensorStore target = writer.open();
  const SliceSink write = [&](const Slice& slice, DType dtype, const void* values) {
    check_finite(slice, dtype, values, target.find(slice.tensor)->dtype);
    target.write(slice, dtype, values);
  };
  drain_holdings(engine.unique_holdings(StateKind::kWeights), with_progress(write, job),
                 engine.ledger());
  const SliceSource base = with_progress(setup.starting_weights(setup.engine_options.seed), job);
  for (const ExportedTensor& tensor : exported.tensors) {
    if (tensor.frozen) copy_tensor(tensor, base, target, job.rank(), job.size());
  }
  writer.sync();
  job.barrier();
}

}  // namespace

ModelDescription describe_trained_model(const Setup& setup, Config& config) {
  const std::vector<TensorSpec> tensors = tensors_of(setup.model);
  ModelDescription model;
  if (!setup.folder.empty()) model.files = read_companion_files(setup.folder);
  if (setup.weights) {
    model.tensors = setup.weights->tensors;
  } else {
    for (const TensorSpec& tensor : tensors)
      model.tensors.push_back({tensor.name, tensor.shape, tensor.name});
    if (!setup.folder.empty()) model.set_dtype(setup.engine_options.zero.dtype);
  }
  for (ExportedTensor& tensor : model.tensors)
    tensor.frozen = !std::ranges::find(tensors, tensor.name, &TensorSpec::name)->trainable;
  if (setup.tuning.lora)
    describe_adapter(model, tensors, *setup.tuning.lora, setup.architecture, setup.base_name);
  if (const std::optional<DType> dtype = read_dtype(config, flag_key("export-dtype")))
    model.set_dtype(*dtype);
  return model;
}

void add_stop_token(ModelDescription& model, int32_t id, const Architecture& architecture) {
  constexpr const char* kFile = "generation_config.json";
  Json settings =
      model.files.contains(kFile) ? parse_json(model.files[kFile], {kFile}) : Json::object();
  reading_json(kFile, [&] {
    const Json given = settings.value("eos_token_id", Json(architecture.stop_ids));
    std::vector<int32_t> ids(given.begin(), given.end());
    if (std::ranges::count(ids, id) > 0) return;
    ids.insert(ids.begin(), id);
    settings["eos_token_id"] = ids;
    settings.erase("_from_model_config");  // or transformers may take config.json's instead
    model.files[kFile] = settings.dump(2) + "\n";
  });
}

void export_trained_model(const ModelDescription& description, const Setup& setup,
                          EngineCore& engine, Job& job, const Path& folder) {
  job.enter("during the export");
  const ModelDescription exported = setup.tuning.lora ? adapter_alone(description) : description;
  ModelWriter writer(exported, folder);
  try {
    write_shards(writer, exported, setup, engine, job);
  } catch (const std::exception& error) {
    job.fail(error);  // first, since removing the files fails the other ranks' writes too
    writer.discard();
    throw;
  }
  if (job.rank() == 0) writer.publish();
  job.barrier();
}

void save_checkpoint(CheckpointWriter& writer, const ModelDescription& description,
                     const Setup& setup, const EngineCore& engine, const DataProgress& data) {
  StateHoldings state;
  for (const StateKind kind : kStateKinds) state[kind] = engine.unique_holdings(kind);
  writer.save({.engine = engine.progress(),
               .data = data,
               .base_fingerprint = setup.base_fingerprint,
               .base_model = setup.base_name,
               .tensors = description.tensors},
              description.files, std::move(state));
}

void load_checkpoint(const Checkpoint& checkpoint, const Setup& setup, EngineCore& engine) {
  const SliceSource base = setup.starting_weights(setup.engine_options.seed);
  for (const StateKind kind : kStateKinds) {
    const TensorStore saved = checkpoint.open(kind);
    const bool partial = kind == StateKind::kWeights && checkpoint.manifest().needs_base();
    engine.load(kind, [&](const Slice& slice, DType dtype, void* target) {
      if (partial && saved.find(slice.tensor) == nullptr) return base(slice, dtype, target);
      saved.read(slice, dtype, target);
    });
  }
  engine.restore(checkpoint.manifest().engine);
}

}  // namespace zerotrain
