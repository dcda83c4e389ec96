#include "runtime/trained_model.h"

#include "runtime/engine_config.h"
#include "runtime/flags.h"
#include "runtime/output_folder.h"

namespace zerotrain {

ModelDescription describe_trained_model(const Setup& setup, Config& config) {
  const std::vector<TensorSpec> tensors = tensors_of(setup.model);
  ModelDescription model{.files = read_companion_files(setup.folder)};
  if (setup.weights) {
    model.tensors = setup.weights->tensors;
  } else {
    for (const TensorSpec& tensor : tensors)
      model.tensors.push_back({tensor.name, tensor.shape, tensor.name});
    model.set_dtype(setup.engine_options.zero.dtype);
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

Path export_trained_model(const ModelDescription& description, const Setup& setup, Engine& engine,
                          Job& job, const Path& output) {
  const ModelDescription exported = setup.tuning.lora ? adapter_alone(description) : description;
  const Path folder =
      setup.tuning.lora ? OutputFolder::adapter_in(output) : OutputFolder::model_in(output);
  ModelWriter writer(exported, folder);
  if (job.rank() == 0) writer.create();
  job.barrier();
  const TensorStore target = writer.open();
  drain_holdings(engine.unique_holdings(StateKind::kWeights),
                 std::bind_front(&TensorStore::write, &target), engine.ledger());
  for (const ExportedTensor& tensor : exported.tensors) {
    if (tensor.frozen)
      copy_tensor(tensor, setup.weights->store.source(), target, job.rank(), job.size());
  }
  writer.sync();
  job.barrier();
  if (job.rank() == 0) writer.publish();
  job.barrier();
  return folder;
}

}  // namespace zerotrain
