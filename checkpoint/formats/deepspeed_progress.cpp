#include "checkpoint/formats/deepspeed_progress.h"

#include <cmath>

#include "core/json.h"
#include "core/text.h"

namespace zerotrain {
namespace {

// Far above any real count, and small enough that the products of counts cannot overflow.
constexpr int64_t kLargestCount = int64_t{1} << 31;

// The optimizer's class is not saved, so it is told by the keys of its state and of its groups.
void read_optimizer(const OptimizerShard& shard, const DeepSpeedFiles& files,
                    DeepSpeedProgress& progress) {
  using Keys = std::vector<std::string>;
  Keys& keys = progress.moment_keys;
  if (const auto states = shard.states(); !states.empty()) {
    for (const auto& [key, value] : states[0]->entries) {
      if (key->text != "step" && !value->is_none()) keys.push_back(key->text);
    }
  }
  std::ranges::sort(keys);
  const auto& groups = shard.parameter_groups();
  const auto has = [&](const char* key) { return !groups.empty() && !(*groups[0])[key].is_none(); };
  // Lamb and RAdam keep the same moments as Adam.
  const bool has_adams_settings =
      groups.empty() ||
      ((has("amsgrad") || has("bias_correction") || has("correct_bias")) && !has("max_coeff"));
  if (keys == Keys{"exp_avg", "exp_avg_sq"} && has_adams_settings) {
    progress.optimizer = "Adam";
  } else if (keys == Keys{"exp_avg"}) {
    progress.optimizer = "Lion";
  } else if (has("dampening") && (keys.empty() || keys == Keys{"momentum_buffer"})) {
    progress.optimizer = keys.empty() ? "SGD" : "SGD with momentum";
  } else {
    const std::string& type = shard.file().root()["ds_config"]["optimizer"]["type"].text;
    throw InputError(
        "{} has {}, and zerotrain resumes only Adam, Lion and SGD. `zerotrain consolidate` writes "
        "its weights, which a new run takes as --model",
        files.folder().string(),
        keys.empty() ? "no moments"
                     : formatted("the state of {} ({})", type.empty() ? "another optimizer" : type,
                                 join(keys)));
  }
  for (const PickleNode* group : groups) {
    const PickleNode& betas = (*group)["betas"];
    progress.groups.push_back({shard.file().scalar((*group)["lr"]),
                               (*group)["weight_decay"].number(), betas.item(0).number(),
                               betas.item(1).number(), (*group)["eps"].number(),
                               (*group)["momentum"].number()});
  }
}

std::optional<LossScaler::State> loss_scaler_in(const OptimizerShard& shard,
                                                const DeepSpeedFiles& files) {
  const PickleNode& scaler = shard.zero()["loss_scaler"];
  if (!scaler.text.ends_with(".DynamicLossScaler")) return std::nullopt;
  const double scale = scaler.attribute("cur_scale").number().value_or(0);
  const int64_t steps = scaler.attribute("cur_iter").integer;
  const int64_t last_overflow = scaler.attribute("last_overflow_iter").integer;
  files.expect(scale > 0 && std::isfinite(scale) && last_overflow >= -1 && last_overflow < steps,
               "its loss scale is impossible");
  return LossScaler::State{scale, scaler.attribute("cur_hysteresis").integer,
                           steps - 1 - last_overflow};
}

// The config is only a file's name if that is what the run was given.
void read_batch(const PickleNode& config, const DeepSpeedFiles& files,
                DeepSpeedProgress& progress) {
  const int64_t stated = config["train_batch_size"].integer;
  progress.data_ranks = files.data_ranks();
  progress.train_batch_size = stated > 0 ? stated : progress.nominal_samples / progress.step;
  progress.step_samples = progress.train_batch_size / files.tensor_ranks();
  files.expect(progress.step_samples > 0 && progress.step_samples < kLargestCount,
               "it does not give its batch size");
  const int64_t rank_batch = ceil_div(progress.step_samples, progress.data_ranks);
  const int64_t micro_batch = config["train_micro_batch_size_per_gpu"].integer;
  const int64_t accumulation = std::max<int64_t>(config["gradient_accumulation_steps"].integer, 1);
  progress.micro_batch =
      std::clamp<int64_t>(micro_batch > 0 ? micro_batch : rank_batch / accumulation, 1, rank_batch);
}

// Under autocast, the module's type is not the one that it computed in.
std::optional<DType> compute_dtype_in(const PickleNode& model) {
  const auto& trained = model["param_shapes"].item(0).entries;
  if (trained.empty() || model["ds_config"]["torch_autocast"]["enabled"].integer != 0)
    return std::nullopt;
  return TorchFile::dtype_of(model["module"][trained[0].first->text]);
}

void read_trainer_state(const Path& file, DeepSpeedProgress& progress) {
  if (!exists(file)) return;
  const Json state = read_json_object(file);
  reading_json(file, [&] {
    if (state.value("global_step", Json()) != progress.step) return;
    if (const auto total = state.value<int64_t>("max_steps", 0); total > 0)
      progress.total_steps = total;
    // For a dataset without a length, the Trainer takes the whole run for one epoch of 2^63 - 1.
    const Json epochs = state.value("epoch", Json());
    if (epochs.is_number() && epochs >= 0 && epochs < kLargestCount &&
        state.value("num_train_epochs", Json(0)) < kLargestCount)
      progress.epochs_done = epochs.get<double>();
  });
}

}  // namespace

DeepSpeedProgress read_deepspeed_progress(const DeepSpeedFiles& files) {
  const TorchFile model_states(files.model_states(0, 0));
  const PickleNode& model = model_states.root();
  const OptimizerShard shard(files.optimizer_states(0, 0));
  const int64_t skipped = model["skipped_steps"].integer;
  files.expect(skipped >= 0 && skipped <= files.step() && files.step() < kLargestCount,
               "its count of steps is impossible");
  if (skipped == files.step()) {
    throw InputError("{} was saved before the first update. Start without --resume",
                     files.folder().string());
  }
  DeepSpeedProgress progress{.step = files.step(),
                             .updates = files.step() - skipped,
                             .nominal_samples = model["global_samples"].integer,
                             .loss_scaler = loss_scaler_in(shard, files),
                             .dtype = compute_dtype_in(model)};
  const PickleNode& config = model["ds_config"];
  read_batch(config, files, progress);
  read_optimizer(shard, files, progress);
  progress.gradient_clipping = shard.zero()["clip_grad"].number();
  if (!progress.gradient_clipping)
    progress.gradient_clipping = config["gradient_clipping"].number();
  read_trainer_state(canonical(files.folder()).parent_path() / kTrainerState, progress);
  return progress;
}

}  // namespace zerotrain
