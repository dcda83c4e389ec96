#include "runtime/output/trained_model.h"

#include "checkpoint/export/serving.h"
#include "checkpoint/pretrained/nf4_values.h"
#include "checkpoint/saving/full_disk.h"
#include "engine/tensor_probes.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {
namespace {

// The values are checked in the dtype that they will be stored in, since a finite value may
// overflow fp16.
void check_finite(const Slice& slice, DType dtype, const void* values, DType stored) {
  const at::Tensor exported =
      host_view(const_cast<void*>(values), slice.size(), dtype).to(scalar_type(stored));
  if (all_finite(exported.data_ptr(), slice.size(), stored)) return;
  throw DivergenceError(
      "the weights of {} are not finite in {}, so no model was written. Lower the learning rate, "
      "or check the model that training started from",
      slice.tensor, name_of(stored));
}

std::optional<int32_t> end_token_of(const StoredModel& model) {
  if (!model.files.find(kTokenizerFile)) return std::nullopt;
  try {
    const std::optional<int32_t> id = Tokenizer::from_files(model.files).eos_id();
    return id < model.architecture.vocabulary ? id : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // data that needs the tokenizer will meet this error again
  }
}

void write_shards(ModelWriter& writer, const ModelDescription& exported, const RunPlan& plan,
                  EngineCore& engine, Job& job) {
  const TensorStore target = writer.open();
  const SliceSink write = [&](const Slice& slice, DType dtype, const void* values) {
    check_finite(slice, dtype, values, target.find(slice.tensor)->dtype);
    target.write(slice, dtype, values);
  };
  drain_shards(engine.unique_shards(StateKind::kWeights), with_progress(write, job),
               engine.memory_tracker());
  const SliceSource base = plan.placement.starting_weights(plan.engine.seed);
  const std::set<std::string> names = tensors_in_nf4(exported.tensors);
  const TensorStore in_nf4 =
      names.empty() ? TensorStore()
                    : with_nf4_values(plan.placement.stored.weights.value().store, names);
  for (const ExportedTensor& tensor : exported.tensors) {
    if (!tensor.frozen) continue;
    copy_tensor(tensor, with_progress(tensor.nf4 ? in_nf4.source() : base, job), target, job.rank(),
                job.size());
  }
  writer.write_pass_through(job.rank(), job.size(), [&] { job.advance(); });
  writer.sync();
}

}  // namespace

ModelDescription describe_trained_model(const Placement& placement) {
  const std::vector<TensorSpec> tensors = tensors_of(placement.model);
  const DType computed_in = placement.memory.zero.dtype;
  ModelDescription model = placement.stored.describe();
  if (!placement.stored.weights) {
    for (const TensorSpec& tensor : tensors)
      model.tensors.push_back(as_transformers_saves(tensor, placement.stored.architecture));
    if (model.files.contains(kModelConfig)) model.set_dtype(computed_in);
  }
  const std::set<std::string> in_nf4 = tensors_in_nf4(placement.model);
  for (ExportedTensor& tensor : model.tensors) {
    tensor.frozen = !std::ranges::find(tensors, tensor.name, &TensorSpec::name)->trainable;
    tensor.nf4 =
        !placement.lora() && in_nf4.contains(tensor.name);  // an adapter has its own record
  }
  // Texts and completions end with the tokenizer's EOS token, whichever one the config names.
  if (const std::optional<int32_t> end = end_token_of(placement.stored)) model.add_stop_token(*end);
  if (placement.lora()) {
    describe_adapter(model, tensors, *placement.lora(), placement.stored.architecture,
                     placement.stored.base,
                     {placement.stored.base_fingerprint, placement.memory.tuning.quantize});
  } else {
    model.keep_precision(computed_in);
  }
  if (const std::optional<DType> dtype = placement.config.export_dtype.if_given())
    model.set_dtype(*dtype);
  return model;
}

std::vector<int64_t> unlearnt_tokens(const StoredModel& model, const Dataset& dataset) {
  const std::optional<int32_t> end_of_turn = dataset.provenance().end_of_turn;
  if (!end_of_turn) return {};
  const ModelDescription base{.files = read_companion_files(CompanionFiles(model.base_folder))};
  TokenIds known = base.stop_ids();
  std::ranges::copy(model.architecture.stop_ids, std::back_inserter(known));
  if (std::ranges::count(known, *end_of_turn) > 0) return {};

  const Tokenizer tokenizer = Tokenizer::from_files(model.files);
  std::ranges::copy(tokenizer.encode(""), std::back_inserter(known));
  const std::vector<bool> occurs = dataset.tokens_used(model.architecture.vocabulary);
  std::vector<int64_t> unlearnt;
  for (const auto& [id, text] : tokenizer.added_tokens()) {
    if (id < std::ssize(occurs) && occurs[id] && std::ranges::count(known, id) == 0)
      unlearnt.push_back(id);
  }
  return unlearnt;
}

ModelDescription exported_part(const ModelDescription& description, const Placement& placement,
                               int64_t longest_sample) {
  if (placement.lora()) return adapter_alone(description);
  ModelDescription model = description;
  model.untie_language_model();
  if (placement.config.seq_len.given())
    model.extend_context(std::min(*placement.config.seq_len, longest_sample));
  return model;
}

void check_some_step_counted(const EngineProgress& progress) {
  if (progress.step == 0 || progress.updates > 0) return;
  throw DivergenceError(
      "every step was skipped, so no model was written. {}`zerotrain data` shows whether the "
      "samples have targets",
      progress.dtype == DType::kFp16 ? "If they overflowed, train for longer, lower "
                                       "fp16.initial_scale_power, or use --dtype fp32. "
                                     : "");
}

void export_trained_model(const ModelDescription& exported, const RunPlan& plan, EngineCore& engine,
                          Job& job, const Path& folder, Log& log,
                          const std::function<void()>& free_disk_space,
                          const std::function<bool()>& is_asked_to_stop) {
  job.enter("during the export");
  PatientWrite patiently(
      job, [&](const std::string& value) { return job.exchange(value); },
      formatted("the model ({})", human_bytes(exported.stored_bytes())),
      [&](const std::string& message) {
        free_disk_space();
        log.warning(message);
      },
      is_asked_to_stop);
  ModelWriter writer(exported, folder);
  job.barrier();  // every rank has seen whether the folder exists
  try {
    patiently.on_first_rank([&] { writer.create(); });
    patiently.on_every_rank([&] { write_shards(writer, exported, plan, engine, job); });
  } catch (const std::exception& error) {
    job.fail(error);  // first, since removing the files fails the other ranks' writes too
    writer.discard();
    throw;
  }
  patiently.on_first_rank([&] { writer.publish(); });
  advise_on_serving(exported, folder, log);
}

void save_checkpoint(CheckpointWriter& writer, const ModelDescription& description,
                     const RunPlan& plan, const EngineCore& engine, DataProgress data) {
  data.grouping = plan.grouping();
  StateShards state;
  for (const StateKind kind : kStateKinds) state[kind] = engine.unique_shards(kind);
  writer.save({.engine = engine.progress(),
               .data = std::move(data),
               .base_fingerprint = plan.placement.stored.base_fingerprint,
               .base_model = plan.placement.stored.base.name,
               .base_revision = plan.placement.stored.base.revision,
               .tensors = description.tensors},
              description, std::move(state));
}

}  // namespace zerotrain
