#include "runtime/training/deepspeed_state.h"

#include <cmath>

#include "runtime/setup/engine_builder.h"

namespace zerotrain {
namespace {

bool is_of_adapter(const StoredSlice& stored) {
  return stored.slice.tensor.find(".lora_A.") != std::string::npos;
}

// In memory, PEFT's names include that of the adapter. Its files leave that out.
std::string as_peft_saves(std::string name) {
  for (const std::string_view part : {".modules_to_save.default", ".default"}) {
    if (const size_t at = name.find(part); at != std::string::npos) name.erase(at, part.size());
  }
  return name;
}

// An adapter is read from one slice for each tensor.
std::vector<StoredSlice> as_adapter_file(const std::vector<StoredSlice>& parts) {
  const auto store = std::make_shared<TensorStore>(parts);
  std::set<std::string> seen;
  std::vector<StoredSlice> tensors;
  for (const StoredSlice& part : parts) {
    if (!seen.insert(part.slice.tensor).second) continue;
    const Slice whole = Slice::whole(part.slice.tensor, part.slice.shape);
    tensors.push_back({.slice = Slice::whole(as_peft_saves(whole.tensor), whole.shape),
                       .file = part.file,
                       .expand = [store, whole](Range elements, void* target) {
                         store->read(whole.subslice(elements), DType::kFp32, target);
                       }});
  }
  return tensors;
}

// Compares a sample of the two, beyond the rounding to the type that DeepSpeed's run kept them in.
bool has_same_values(const TensorStore& saved, const SliceSource& base, const Slice& whole) {
  constexpr int64_t kSample = 1024;
  const int64_t count = std::min(whole.size(), kSample);
  const Slice sample = whole.subslice(Range{0, count}.shifted((whole.size() - count) / 2));
  std::vector<float> there(count);
  std::vector<float> here(count);
  saved.read(sample, DType::kFp32, there.data());
  base(sample, DType::kFp32, here.data());
  const float rounding = saved.find(whole.tensor)->dtype == DType::kFp16 ? 0x1p-10F : 0x1p-7F;
  return std::ranges::equal(there, here, [&](float a, float b) {
    return std::abs(a - b) <= rounding * std::abs(b) + 0x1p-24F;
  });
}

class StateMatcher {
 public:
  StateMatcher(const DeepSpeedCheckpoint& checkpoint, const Placement& placement)
      : checkpoint_(checkpoint),
        placement_(placement),
        architecture_(placement.stored.architecture),
        untrained_(checkpoint.tensors.untrained(architecture_)) {
    for (const TensorSpec& tensor : tensors_of(placement.model))
      (tensor.trainable ? trained_ : frozen_).push_back(tensor);
  }

  TensorStore under_own_names(const std::vector<StoredSlice>& state) const {
    const bool had_adapter = std::ranges::any_of(state, is_of_adapter);
    if (had_adapter != placement_.lora().has_value())
      refuse(had_adapter ? "it trained a LoRA adapter" : "it trained no LoRA adapter");
    return had_adapter ? of_adapter(state) : of_model(state);
  }

  // The run's checkpoints and its export take what does not train from the base model.
  void check_untrained() const {
    const TensorStore saved(untrained_);
    const auto check = [&](const std::string& name, const Shape& shape, const SliceSource& base) {
      const StoredSlice* any = saved.find(name);
      if (any == nullptr ||
          (any->slice.shape == shape && has_same_values(saved, base, Slice::whole(name, shape))))
        return;
      throw InputError(
          "{} has other values than {} for {}, which does not train. Give the --model that its run "
          "started from, or the one that `zerotrain consolidate` writes from it",
          checkpoint_.folder.string(), placement_.stored.base.name, name);
    };
    const SliceSource base = placement_.starting_weights(0);
    for (const TensorSpec& tensor : frozen_) check(tensor.name, tensor.shape, base);
    for (const auto& buffer : architecture_.buffers) {
      const std::vector<float>& values = buffer.second;
      check(buffer.first, {std::ssize(values)}, [&](const Slice& slice, DType, void* target) {
        std::copy_n(&values[slice.range.begin], slice.size(), static_cast<float*>(target));
      });
    }
  }

 private:
  [[noreturn]] void refuse(std::string_view difference) const {
    throw InputError(
        "{} is of another model, or trained other parts of it: {}. Give the --model, --freeze and "
        "LoRA flags that match its run",
        checkpoint_.folder.string(), difference);
  }

  TensorStore of_model(const std::vector<StoredSlice>& state) const {
    std::set<std::string> unused;
    for (const StoredSlice& stored : state) unused.insert(stored.slice.tensor);
    const TensorStore untrained(untrained_);
    for (const TensorSpec& tensor : trained_) {
      if (untrained.find(tensor.name) != nullptr) refuse(formatted("it froze {}", tensor.name));
    }
    Log silent;
    PretrainedWeights matched =
        match_weights(state, trained_, architecture_, checkpoint_.folder, silent);
    for (const ExportedTensor& tensor : matched.tensors) {
      for (const TensorEntry& entry : tensor.entries()) unused.erase(entry.name);
    }
    if (!unused.empty()) refuse(formatted("it trained {}, and this run does not", *unused.begin()));
    return std::move(matched.store);
  }

  Path adapter_config() const {
    const Path beside = checkpoint_.trainer_folder() / kAdapterConfig;
    if (exists(beside)) return beside;
    if (placement_.config.adapter.given()) return Path(*placement_.config.adapter) / kAdapterConfig;
    throw InputError(
        "{} trained a LoRA adapter, whose settings it does not record. Copy the run's {} to {}",
        checkpoint_.folder.string(), kAdapterConfig, beside.string());
  }

  TensorStore of_adapter(const std::vector<StoredSlice>& state) const {
    Adapter adapter = read_adapter(adapter_config(), as_adapter_file(state), architecture_);
    const LoraOptions& there = adapter.options;
    const LoraOptions& here = placement_.lora().value();
    if (there.rank != here.rank || there.scale() != here.scale()) {
      refuse(formatted("its adapter has the rank {} and the scale {:g}, and this one {} and {:g}",
                       there.rank, there.scale(), here.rank, here.scale()));
    }
    if (there.token_rows != here.token_rows) refuse("its adapter trained the rows of other tokens");
    for (const TensorSpec& tensor : trained_) {
      if (adapter.store.find(tensor.name) == nullptr)
        refuse(formatted("it did not train {}", tensor.name));
    }
    for (const TensorSpec& tensor :
         tensors_of(build_language_model(architecture_, {}, {.lora = there}))) {
      if (tensor.trainable && std::ranges::count(trained_, tensor.name, &TensorSpec::name) == 0)
        refuse(formatted("it trained {}, and this run does not", tensor.name));
    }
    return std::move(adapter.store);
  }

  const DeepSpeedCheckpoint& checkpoint_;
  const Placement& placement_;
  const Architecture& architecture_;
  std::vector<StoredSlice> untrained_;
  std::vector<TensorSpec> trained_;
  std::vector<TensorSpec> frozen_;
};

}  // namespace

DeepSpeedState::DeepSpeedState(const DeepSpeedCheckpoint& checkpoint, const Placement& placement)
    : progress_(checkpoint.progress) {
  if (progress_.optimizer != placement.optimizer.name()) {
    throw InputError(
        "{0} has the state of {1}, and this run uses {2}. Go back to {1}, or start a new run from "
        "the "
        "--model that `zerotrain consolidate` writes",
        checkpoint.folder.string(), progress_.optimizer, placement.optimizer.name());
  }
  const Architecture& architecture = placement.stored.architecture;
  const StateMatcher matcher(checkpoint, placement);
  stores_.push_back(matcher.under_own_names(checkpoint.tensors.master_weights(architecture)));
  for (size_t m = 0; m < progress_.moment_keys.size(); ++m)
    stores_.push_back(matcher.under_own_names(checkpoint.tensors.moment(m, architecture)));
  matcher.check_untrained();
}

void DeepSpeedState::load(const RunPlan& plan, EngineCore& engine) const {
  for (size_t kind = 0; kind < stores_.size(); ++kind)
    load_state(kStateKinds.at(kind), stores_[kind], /*partial=*/true, plan, engine);
  engine.restore({.step = progress_.step,
                  .updates = progress_.updates,
                  .loss_scaler = progress_.loss_scaler.value_or(engine.progress().loss_scaler)});
}

}  // namespace zerotrain
