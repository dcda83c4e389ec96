#include "runtime/training/deepspeed_settings.h"

#include <cmath>

#include "runtime/training/resume.h"

namespace zerotrain {
namespace {

// Whether the command has no batch sizes, or those that gave DeepSpeed's ranks their batch.
bool repeats_batch(const RunConfig& config, const DeepSpeedProgress& saved) {
  if (const std::optional<int64_t> total = config.global_batch.if_given())
    return total == saved.train_batch_size || total == saved.step_samples;
  const int64_t accumulation = saved.step_samples / saved.data_ranks / saved.micro_batch;
  return config.micro_batch.value_or(saved.micro_batch) * config.grad_accum.value_or(accumulation) *
             saved.data_ranks ==
         saved.step_samples;
}

// The settings in which a run differs from DeepSpeed's, in words.
class Differences {
 public:
  const std::vector<std::string>& all() const { return all_; }

  void add(std::string difference) {
    if (std::ranges::count(all_, difference) == 0) all_.push_back(std::move(difference));
  }

  void compare(std::string_view what, std::optional<double> there, double here) {
    constexpr double kRounding = 1e-5;
    if (there && std::abs(*there - here) > kRounding * std::abs(here))
      add(formatted("{} is {:g} there and {:g} here", what, *there, here));
  }

 private:
  std::vector<std::string> all_;
};

void compare_optimizers(const DeepSpeedProgress& saved, const RunPlan& plan, Differences& found) {
  OptimizerOptions next = plan.engine.optimizer;
  if (plan.engine.schedule) plan.engine.schedule(saved.updates, next);
  const auto lacks_decay = [](const DeepSpeedGroup& group) { return group.weight_decay == 0.0; };
  const bool decays = !std::ranges::all_of(saved.groups, lacks_decay);
  for (const DeepSpeedGroup& group : saved.groups) {
    found.compare("the next step's learning rate", group.learning_rate, next.learning_rate);
    found.compare("beta1", group.beta1, next.beta1);
    found.compare("beta2", group.beta2, next.beta2);
    found.compare("eps", group.epsilon, next.epsilon);
    found.compare("the momentum", group.momentum, next.momentum);
    if (!decays || !lacks_decay(group))
      found.compare("the weight decay", group.weight_decay, next.weight_decay);
  }
  const bool trains_vectors = std::ranges::any_of(
      tensors_of(plan.placement.model),
      [](const TensorSpec& tensor) { return tensor.trainable && tensor.shape.size() == 1; });
  const bool spared_some = std::ranges::any_of(saved.groups, lacks_decay);
  if (decays && trains_vectors && next.weight_decay > 0 &&
      spared_some == next.decay_biases_and_norms) {
    found.add(formatted("weight decay spares some parameters only {} (--set {}={})",
                        spared_some ? "there" : "here",
                        plan.placement.config.spare_biases_and_norms.key(), spared_some));
  }
}

// The Trainer copies the tokenizer's ids into the config that it saves.
void compare_models(const Path& saved_config, const StoredModel& model, Differences& found) {
  if (!exists(saved_config)) return;
  Json saved = read_json_object(saved_config);
  for (const char* key :
       {"architectures", "bos_token_id", "eos_token_id", "pad_token_id", "vocab_size"})
    saved.erase(key);
  if (const auto difference = first_difference_of_configs(
          saved, read_json_object(model.files.find(kModelConfig).value())))
    found.add(formatted("in {}, {}", kModelConfig, *difference));
}

}  // namespace

RunConfig resumed_config(RunConfig config, const DeepSpeedCheckpoint& checkpoint, Log& log) {
  const DeepSpeedProgress& saved = checkpoint.progress;
  const ObjectiveTraits& objective = traits_of(*config.objective);
  if (objective.takes_rewards) {
    config.objective.reject(
        "DeepSpeed's checkpoint does not say which prompts were answered. `zerotrain consolidate` "
        "writes its weights, which a new run takes as --model");
  }
  if (repeats_batch(config, saved)) {
    const int64_t accumulation = ceil_div(saved.step_samples, saved.micro_batch * saved.data_ranks);
    config.kept_batch = Grouping{.shape = {saved.micro_batch, accumulation, saved.data_ranks},
                                 .samples = saved.step_samples};
  }
  if (const Path folder = checkpoint.trainer_folder();
      exists(folder / kAdapterWeights) && !config.adapter.given() && !config.lora_rank.given()) {
    config.adapter.set(folder);
    log.note(
        formatted("the adapter's settings are those in {}", (folder / kAdapterConfig).string()));
  }
  // Otherwise the reference would be the model that the engine starts with, which has trained.
  if (objective.takes_reference && !config.reference.given()) {
    config.reference.set(*config.model);
    log.note(formatted("the reference is the model that DeepSpeed's run started from, {}",
                       *config.model));
  }
  return config;
}

DataPosition position_after(const DeepSpeedProgress& saved, const DataProgress& current,
                            ChangedData changed_data, Log& log) {
  if (changed_data == ChangedData::kRestart) return {};
  const int64_t batch = saved.step_samples;
  const int64_t per_epoch = ceil_div(current.samples, batch);
  const DataPosition by_steps{saved.step / per_epoch, saved.step % per_epoch * batch};
  if (!saved.epochs_done) return by_steps;
  // The Trainer pads or drops the last batch of an epoch, so its fraction is off by up to a batch.
  const auto epoch = static_cast<int64_t>(*saved.epochs_done);
  const double sample =
      (*saved.epochs_done - static_cast<double>(epoch)) * static_cast<double>(current.samples);
  if (epoch == by_steps.epoch &&
      std::abs(sample - static_cast<double>(by_steps.sample)) < static_cast<double>(batch))
    return by_steps;
  log.warning(formatted(
      "the Trainer had done {:.2f} epochs, which {} of {} do not make of these {}. Its data was "
      "different, or it dropped each epoch's last batch. The position follows its epochs",
      *saved.epochs_done, counted(saved.step, "step"), batch, counted(current.samples, "sample")));
  return {epoch, std::min<int64_t>(std::llround(sample), current.samples - 1) / batch * batch};
}

void check_steps_are_left(const DeepSpeedCheckpoint& checkpoint, int64_t total_steps) {
  if (checkpoint.progress.step < total_steps) return;
  throw InputError(
      "{} has taken {}, so none is left. --epochs and --max-steps count them all: raise one, or "
      "have "
      "`zerotrain consolidate` write the model",
      checkpoint.folder.string(), counted(checkpoint.progress.step, "step"));
}

void announce_resume(const DeepSpeedCheckpoint& checkpoint, const DataProgress& start, Log& log) {
  log.note(formatted("resuming from DeepSpeed's checkpoint {}, after step {}",
                     checkpoint.folder.string(), checkpoint.progress.step));
  const auto& [epoch, sample] = start.position;
  const char* order = sample == 0 ? ""
                      : start.shuffled
                          ? ". zerotrain's shuffle differs from the Trainer's, so the rest of "
                            "this epoch repeats some samples and misses others"
                          : ", which is the next one if DeepSpeed's run did not shuffle either";
  log.note(formatted("the data goes on at sample {} of epoch {}{}", sample + 1, epoch + 1, order));
}

void warn_of_other_settings(const DeepSpeedCheckpoint& checkpoint, const RunPlan& plan,
                            int64_t total_steps, Log& log) {
  const DeepSpeedProgress& saved = checkpoint.progress;
  const RunConfig& config = plan.placement.config;
  Differences found;
  const auto compare_exactly = [&](std::string_view what, const auto& there, const auto& here) {
    if (there != here) found.add(formatted("{} is {} there and {} here", what, there, here));
  };
  compare_optimizers(saved, plan, found);
  found.compare("gradient_clipping", saved.gradient_clipping, *config.gradient_clipping);
  compare_exactly("the batch size", saved.step_samples, *config.global_batch);
  compare_exactly("the last step", saved.total_steps.value_or(total_steps), total_steps);
  const DType dtype = plan.engine.zero.dtype;
  compare_exactly("the precision", name_of(saved.dtype.value_or(dtype)), name_of(dtype));
  compare_models(checkpoint.trainer_folder() / kModelConfig, plan.placement.stored, found);
  if (const Path adapter = checkpoint.trainer_folder() / kAdapterConfig;
      plan.placement.lora() && exists(adapter)) {
    const Json dropout = read_json_object(adapter).value("lora_dropout", Json());
    if (dropout.is_number())
      found.compare("lora_dropout", dropout.get<double>(), plan.placement.lora()->dropout);
  }
  if (found.all().empty()) return;
  log.warning(
      formatted("this run's settings differ from those of DeepSpeed's, and apply from now on: {}",
                join(found.all(), "; ")));
}

}  // namespace zerotrain
