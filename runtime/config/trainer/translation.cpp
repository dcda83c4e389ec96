#include "runtime/config/trainer/translation.h"

#include "runtime/config/run_config.h"
#include "runtime/config/trainer/table.h"

namespace zerotrain {
namespace {

class Translator {
 public:
  Translator(TrainerArguments& arguments, Document& config, Log& log)
      : arguments_(arguments),
        config_(config),
        log_(log),
        has_optimizer_(!config.value(own_.optimizer.key()).empty()),
        has_scheduler_(!config.value(own_.scheduler.key()).empty()),
        objective_(find_objective()) {}

  Translation run() && {
    for (const auto& [name, argument] : trainer_table()) {
      if (argument.use == TrainerArgument::Use::kAsIs)
        set(argument.detail, name, arguments_.take(name));
    }
    read_model();
    read_data();
    read_samples();
    read_objective();
    read_batch();
    read_optimizer();
    read_schedule();
    read_precision();
    read_lora();
    read_validation();
    read_saving();
    read_logging();
    return std::move(result_);
  }

 private:
  using Words = std::map<std::string, std::string>;

  bool has(const std::string& name) const { return !arguments_.peek(name).is_null(); }
  bool is_on(const std::string& name) { return arguments_.take_switch(name).value_or(false); }
  bool has_flag(const AnySetting& setting) const {
    return arguments_.own_settings().flags.contains(setting.flag().name);
  }
  bool generates() const { return objective_ == "grpo" || objective_ == "distill"; }

  // The first of these names for one argument that is given.
  std::string one_of(std::initializer_list<const char*> names) const {
    const auto* found = std::ranges::find_if(names, [&](const char* name) { return has(name); });
    return found != names.end() ? *found : *names.begin();
  }

  void set(const std::string& key, const std::string& name, const Json& value) {
    if (value.is_null()) return;
    if (!config_.is_built_in(key))
      note_replacement(arguments_.origin_of(name), key, config_.value(key), value, log_);
    config_.impose(key, value, arguments_.origin_of(name));
  }
  void set(const AnySetting& setting, const std::string& name, const Json& value) {
    set(setting.key(), name, value);
  }
  void pass(const AnySetting& setting, const std::string& name) {
    set(setting, name, arguments_.take(name));
  }
  void turn_on(const AnySetting& setting, const std::string& name) {
    if (is_on(name)) set(setting, name, true);
  }
  void by_default(const AnySetting& setting, const Json& value, std::string as_argument = "") {
    result_.defaults.push_back({setting.key(), value, std::move(as_argument)});
  }

  // What `choices` has for the argument's value. Any other value is refused.
  std::optional<std::string> choose(const std::string& name, const Words& choices) {
    const std::optional<std::string> word = arguments_.take_word(name);
    if (!word) return std::nullopt;
    if (choices.contains(*word)) return choices.at(*word);
    std::vector<std::string> known;
    for (const auto& [choice, meaning] : choices) known.push_back(choice);
    arguments_.refuse(name, "zerotrain implements " + alternatives(known));
    return std::nullopt;
  }

  // TRL has a script for each objective, so here it must be told by its arguments.
  std::string find_objective() const {
    const auto& flags = arguments_.own_settings().flags;
    if (has_flag(own_.objective) && !flags.at("objective").empty())
      return lowercase(flags.at("objective").back());
    if (has("teacher_model_name_or_path")) return "distill";
    if (has("reward_funcs") || has("num_generations") || has("reward_model_name_or_path") ||
        has_flag(own_.reward))
      return "grpo";
    const bool has_other_loss =
        has("loss_type") &&
        as_typed(arguments_.peek("loss_type")).find("nll") == std::string::npos &&
        arguments_.peek("loss_type") != "dft";
    return has("beta") || has_other_loss ? "dpo" : "sft";
  }

  // What a file says of its model or its data does not hold for others on the command line.
  bool is_outdated(const std::string& name, const std::string& subject,
                   const AnySetting& own) const {
    return !arguments_.is_on_command_line(name) &&
           (arguments_.is_on_command_line(subject) || has_flag(own));
  }

  void read_model() {
    if (!is_outdated("model_revision", "model_name_or_path", own_.model) &&
        arguments_.peek("model_revision") != "main")
      pass(own_.revision, "model_revision");
    if (is_on("load_in_4bit")) set(own_.quantize_base, "load_in_4bit", "nf4");
    if (is_on(one_of({"use_cpu", "no_cuda"})))
      set(own_.device, one_of({"use_cpu", "no_cuda"}), "cpu");
    pass(own_.router_aux_loss, "router_aux_loss_coef");
    if (!has_flag(own_.chat_template)) pass(own_.chat_template_text, "chat_template");
    turn_on(own_.cpu_checkpointing, "activation_offloading");
    if (const std::optional<bool> recomputes = arguments_.take_switch("gradient_checkpointing")) {
      set(own_.recompute, "gradient_checkpointing", *recomputes);
    } else if (!has_flag(own_.recompute_level) && !has_flag(own_.auto_fit)) {
      by_default(own_.recompute, true, "gradient_checkpointing true");
    }
  }

  // The name of one split of --dataset_name.
  std::string split_of_dataset(const std::string& split, const char* usual) {
    std::string name = as_typed(arguments_.take("dataset_name"));
    for (const std::string& part : {one_of({"dataset_config", "dataset_config_name"}), split}) {
      if (has(part) && !is_outdated(part, "dataset_name", own_.data)) {
        name += ':' + as_typed(arguments_.take(part));
      } else if (part == split && usual != nullptr) {
        name += formatted(":{}", usual);
      }
    }
    return name;
  }

  void read_mixture(const std::string& name) {
    const Json given = arguments_.take_structure(name);
    Json names;
    Json weights;
    for (Json entry : given.contains("datasets") ? given["datasets"] : given) {
      std::vector<std::string> parts;
      for (const char* key : {"path", "id", "name", "config", "split"}) {
        if (entry.contains(key) && !entry[key].is_null()) parts.push_back(as_typed(entry[key]));
        if (entry.is_object()) entry.erase(key);
      }
      if (entry.contains("fraction")) weights.push_back(std::exchange(entry["fraction"], nullptr));
      if (!std::ranges::all_of(entry, &Json::is_null) || (given.is_object() && given.size() > 1))
        return arguments_.refuse(name,
                                 "zerotrain implements only an entry's path, name, split and "
                                 "fraction. Give --data, --data-weights and --columns instead");
      names.push_back(join(parts, ":"));
    }
    set(own_.data, name, names);
    set(own_.data_weights, name, weights);
  }

  void read_data() {
    if (has_flag(own_.data)) return;
    const std::string mixture = one_of({"datasets", "dataset_mixture"});
    if (has(mixture) && !is_outdated(mixture, "dataset_name", own_.data)) {
      read_mixture(mixture);
    } else if (has("dataset_name")) {
      set(own_.data, "dataset_name", split_of_dataset("dataset_train_split", nullptr));
    } else {
      pass(own_.data, "train_file");
    }
  }

  void read_samples() {
    if (const Json column = arguments_.take("dataset_text_field");
        !column.is_null() && column != "text")
      set(own_.columns, "dataset_text_field", "text=" + as_typed(column));
    if (generates() && has("dataset_prompt_column")) {
      set(own_.columns, "dataset_prompt_column",
          "prompt=" + as_typed(arguments_.take("dataset_prompt_column")));
      set(own_.chat, "dataset_prompt_column", true);
    }
    if (choose("train_sampling_strategy",
               {{"random", ""}, {"group_by_length", ""}, {"sequential", "in order"}}) == "in order")
      set(own_.no_shuffle, "train_sampling_strategy", true);
    if (generates()) {
      if (arguments_.take_switch("shuffle_dataset") == false)
        set(own_.no_shuffle, "shuffle_dataset", true);
      return;
    }
    const std::string length = one_of({"max_length", "max_seq_length", "block_size"});
    pass(own_.seq_len, length);
    if (!arguments_.is_unset_on_purpose(length)) by_default(own_.seq_len, 1024, "max_length 1024");
    if (objective_ != "sft") return by_default(own_.train_on, "whole-chats");
    turn_on(own_.packing, "packing");
    if (length != "block_size" && !arguments_.is_unset_on_purpose(length))
      by_default(own_.cut_texts, true);
    if (is_on("assistant_only_loss")) return set(own_.train_on, "assistant_only_loss", "answers");
    if (arguments_.take_switch("completion_only_loss") == false)
      return set(own_.train_on, "completion_only_loss", "all");
    by_default(own_.train_on, "whole-chats", "assistant_only_loss false");
  }

  void read_objective() {
    const bool is_named = has_flag(own_.objective);
    if (objective_ == "sft") {
      choose("loss_type", {{"nll", ""}, {"chunked_nll", ""}});
    } else if (objective_ == "distill") {
      set(own_.on_policy, "teacher_model_name_or_path", true);
      const double beta = arguments_.take_number("beta").value_or(1);
      if (beta != 0 && beta != 1)
        arguments_.refuse("beta", "zerotrain implements 0 and 1, the forward and the reverse KL");
      by_default(own_.divergence, beta == 0 ? "forward" : "reverse", has("beta") ? "" : "beta 1");
    } else if (objective_ == "grpo") {
      read_grpo();
    } else if (const auto loss = choose(
                   "loss_type", {{"sigmoid", "dpo"}, {"ipo", "ipo"}, {"apo_zero", "apo_zero"}})) {
      if (is_named && objective_ != "dpo" && objective_ != *loss)
        arguments_.refuse("loss_type", "--objective names another. Keep one");
      objective_ = *loss;
    }
    if (objective_ != "sft" && objective_ != "distill") pass(own_.beta, "beta");
    if (generates()) turn_on(own_.log_completions, "log_completions");
    turn_on(own_.no_dropout, "disable_dropout");
    config_.impose(own_.objective.key(), objective_, "the Trainer's arguments");
    arguments_.take_over(own_.objective);
  }

  void read_grpo() {
    pass(own_.loss_type, "loss_type");
    if (const auto scaling = choose("scale_rewards", {{"group", "group"},
                                                      {"true", "group"},
                                                      {"batch", "batch"},
                                                      {"none", "none"},
                                                      {"false", "none"}}))
      set(own_.scale_rewards, "scale_rewards", *scaling);
    turn_on(own_.mask_truncated_completions, "mask_truncated_completions");
    pass(own_.reward_weights, "reward_weights");
    if (has_flag(own_.reward)) return;
    Json rewards;
    std::vector<std::string> unknown;
    for (std::string reward : arguments_.take_list("reward_funcs")) {
      const size_t dot = reward.rfind('.');
      if (reward == "think_format_reward") {
        rewards.push_back(R"(regex:(?s)\A<think>(?!.*<think>).*</think>)");
      } else if (dot != std::string::npos) {
        std::replace(reward.begin(), reward.begin() + static_cast<ptrdiff_t>(dot), '.', '/');
        rewards.push_back(reward.replace(dot, 1, ".py:"));
      } else {
        unknown.push_back(excerpt(reward));
      }
    }
    if (!unknown.empty()) {
      return arguments_.refuse(
          "reward_funcs",
          formatted("zerotrain has no reward {}. Name a function as module.function, or give "
                    "--reward number, exact or regex:PATTERN",
                    alternatives(unknown)));
    }
    set(own_.reward, "reward_funcs", rewards);
  }

  void read_batch() {
    constexpr const char* kMicro = "per_device_train_batch_size";
    constexpr const char* kAccumulation = "gradient_accumulation_steps";
    constexpr int kUsualMicro = 8;
    if (arguments_.take_number("max_steps").value_or(-1) > 0) {
      pass(own_.max_steps, "max_steps");
    } else {
      pass(own_.epochs, "num_train_epochs");
      by_default(own_.epochs, 3, "num_train_epochs 3");
    }
    if (objective_ != "grpo") {
      pass(own_.micro_batch, kMicro);
      pass(own_.grad_accum, kAccumulation);
      if (!is_decided(config_.value(own_.global_batch.key())))
        by_default(own_.micro_batch, kUsualMicro, formatted("{} {}", kMicro, kUsualMicro));
      return;
    }
    if (has_flag(own_.micro_batch) || has_flag(own_.grad_accum)) return;
    // A DeepSpeed config beside TRL counts answers too.
    const auto factor = [&](const char* name, const AnySetting& setting, double usual) {
      const double size = arguments_.take_number(name).value_or(
          as_number(config_.value(setting.key())).value_or(usual));
      config_.erase(setting.key());
      if (size >= 1 && size <= setting.rules().bounds.most && size == std::floor(size))
        return static_cast<int64_t>(size);
      arguments_.refuse(name, "it must be " + setting.what_it_takes());
      return int64_t{1};
    };
    const int64_t accumulation = factor(kAccumulation, own_.grad_accum, 1);
    result_.answers_on_a_rank = factor(kMicro, own_.micro_batch, kUsualMicro) * accumulation;
    config_.erase(own_.global_batch.key());
    if (const auto steps = arguments_.take_number("steps_per_generation");
        steps && *steps != static_cast<double>(accumulation))
      arguments_.refuse(
          "steps_per_generation",
          "zerotrain generates for each step, so it must equal gradient_accumulation_steps");
  }

  double usual_rate() const { return objective_ == "sft" ? 2e-5 : 1e-6; }

  // As under the Trainer, a DeepSpeed config's optimizer and scheduler take precedence.
  void read_optimizer() {
    by_default(own_.lr, usual_rate(),
               objective_ == "sft" ? "learning_rate 2e-5" : "learning_rate 1e-6");
    by_default(own_.spare_biases_and_norms, !has_optimizer_);
    if (has("adam_beta1") || has("adam_beta2")) {
      set(own_.betas, one_of({"adam_beta1", "adam_beta2"}),
          {arguments_.take_number("adam_beta1").value_or(0.9),
           arguments_.take_number("adam_beta2").value_or(0.999)});
    }
    if (has_optimizer_) return;
    Words types = {{"sgd", "SGD"}, {"lion_32bit", "Lion"}, {"paged_lion_32bit", "Lion"}};
    for (const char* name :
         {"adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"})
      types[name] = "AdamW";
    for (const char* name :
         {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"})
      types[name] = "adamw_8bit";
    if (const auto type = choose("optim", types)) set(own_.optimizer_type, "optim", *type);
  }

  void read_schedule() {
    const std::string warmup = as_number(arguments_.peek("warmup_steps")).value_or(0) > 0
                                   ? "warmup_steps"
                                   : one_of({"warmup_ratio", "warmup_steps"});
    if (has_scheduler_ || has_flag(own_.scheduler_type)) {
      if (has_scheduler_) return pass(own_.warmup_steps, warmup);
      return set(flag_key(own_.warmup_steps.flag().name), warmup, arguments_.take(warmup));
    }
    const std::optional<std::string> type =
        choose("lr_scheduler_type", {{"linear", "linear"},
                                     {"cosine", "cosine"},
                                     {"cosine_with_min_lr", "cosine"},
                                     {"constant", "constant"},
                                     {"constant_with_warmup", "constant"}});
    type ? set(own_.scheduler_type, "lr_scheduler_type", *type)
         : by_default(own_.scheduler_type, "linear", "lr_scheduler_type linear");
    const std::optional<std::string> named = arguments_.take_word("lr_scheduler_type");
    if (named != "constant") pass(own_.warmup_steps, warmup);
    read_floor(named == "cosine_with_min_lr");
  }

  void read_floor(bool is_needed) {
    constexpr const char* kName = "lr_scheduler_kwargs";
    Json options = arguments_.take_structure(kName);
    if (!is_needed) {
      if (!options.empty())
        arguments_.refuse(kName, "zerotrain implements it only for cosine_with_min_lr");
      return;
    }
    const double peak =
        as_number(config_.value(own_.lr.key())).value_or(has_flag(own_.lr) ? 0 : usual_rate());
    if (options.size() == 1 && options.contains("min_lr_rate"))
      return set(own_.min_lr_rate, kName, options["min_lr_rate"]);
    if (options.size() == 1 && options.contains("min_lr") && as_number(options["min_lr"]) &&
        peak > 0)
      return set(own_.min_lr_rate, kName, as_number(options["min_lr"]).value_or(0) / peak);
    arguments_.refuse(
        "lr_scheduler_type",
        R"(it needs lr_scheduler_kwargs such as {"min_lr_rate": 0.1}, or "min_lr" and a learning_rate)");
  }

  // TRL computes in bf16 unless it is told otherwise, and then in the dtype that it loads.
  void read_precision() {
    const std::optional<bool> bf16 = arguments_.take_switch("bf16");
    const bool fp16 = is_on("fp16");
    if (bf16 == true && fp16) return arguments_.refuse("fp16", "bf16 is true too. Enable only one");
    if (bf16 == true || fp16)
      return set(own_.dtype, fp16 ? "fp16" : "bf16", fp16 ? "fp16" : "bf16");
    const std::string name = one_of({"dtype", "torch_dtype"});
    const std::optional<std::string> loaded = choose(
        name, {{"auto", "auto"}, {"bfloat16", "bf16"}, {"float16", "fp16"}, {"float32", "fp32"}});
    if (loaded == "bf16" || (bf16 == false && loaded != "auto"))
      return set(own_.dtype, loaded ? name : "bf16", loaded.value_or("fp32"));
    if (!is_decided(config_.value(own_.fp16.key()))) by_default(own_.bf16, "auto");
  }

  void read_lora() {
    const bool uses_peft = is_on("use_peft");
    if (!uses_peft && !has_flag(own_.lora_rank)) return;
    pass(own_.lora_rank, "lora_r");
    pass(own_.lora_alpha, "lora_alpha");
    pass(own_.modules_to_save, "lora_modules_to_save");
    turn_on(own_.use_rslora, "use_rslora");
    std::vector<std::string> targets = arguments_.take_list("lora_target_modules");
    const bool adapts_experts = has("lora_target_parameters");
    std::ranges::copy(arguments_.take_list("lora_target_parameters"), std::back_inserter(targets));
    if (!targets.empty())
      set(own_.lora_targets, one_of({"lora_target_modules", "lora_target_parameters"}), targets);
    // The other objectives compare log-probabilities, and so train without dropout.
    const bool may_drop = objective_ == "sft" || objective_ == "distill";
    if (may_drop) pass(own_.lora_dropout, "lora_dropout");
    if (!uses_peft) return;
    by_default(own_.lora_rank, 16, "lora_r 16");
    by_default(own_.lora_alpha, 32, "lora_alpha 32");
    by_default(own_.lora_targets, "peft", "PEFT's lora_target_modules");
    by_default(own_.trainable_tokens, "none");
    if (may_drop && !adapts_experts) by_default(own_.lora_dropout, 0.05, "lora_dropout 0.05");
  }

  // "epoch", "steps", or "no", which YAML may have made false.
  std::optional<std::string> strategy(const std::string& name) {
    return choose(
        name,
        {{"no", "no"}, {"false", "no"}, {"steps", "steps"}, {"epoch", "epoch"}, {"best", "no"}});
  }

  void read_validation() {
    const std::string name = one_of({"eval_strategy", "evaluation_strategy"});
    const bool has_own_data = has_flag(own_.eval_data) || has_flag(own_.eval_split);
    const std::string when =
        strategy(name).value_or(has_own_data && has("eval_steps") ? "steps" : "no");
    if (when == "no") return;
    const std::string steps = one_of({"eval_steps", "logging_steps"});
    when == "epoch" ? set(own_.eval_steps, name, when)
                    : set(own_.eval_steps, steps, has(steps) ? arguments_.take(steps) : Json(10));
    turn_on(own_.keep_best, "load_best_model_at_end");
    if (generates()) {
      choose("metric_for_best_model", {{"reward", ""}, {"eval_reward", ""}});
    } else {
      choose("metric_for_best_model", {{"loss", ""}, {"eval_loss", ""}});
    }
    if (has_own_data) return;
    if (has("validation_file")) return pass(own_.eval_data, "validation_file");
    if (has("test_split_size")) return pass(own_.eval_split, "test_split_size");
    std::error_code unreadable;
    if (!has("dataset_name") || has_flag(own_.data) ||
        is_regular_file(Path(as_typed(arguments_.peek("dataset_name"))), unreadable))
      return arguments_.refuse(name, "it needs held-out data. Give --eval-data or --eval-split");
    set(own_.eval_data, name, split_of_dataset("dataset_test_split", "test"));
  }

  // Under the strategy "no", a run still makes its automatic checkpoints.
  void read_saving() {
    const std::string when = strategy("save_strategy").value_or("steps");
    if (when == "epoch") set(own_.save_steps, "save_strategy", when);
    if (when == "steps") by_default(own_.save_steps, 500, "save_steps 500");
    if (when == "steps") pass(own_.save_steps, "save_steps");
    const std::optional<std::string> resume = arguments_.take_word("resume_from_checkpoint");
    if (resume == "true") set(own_.resume, "resume_from_checkpoint", "auto");
    if (resume != "true" && resume != "false") pass(own_.resume, "resume_from_checkpoint");
    turn_on(own_.restart_data, "ignore_data_skip");
  }

  void read_logging() {
    if (as_number(arguments_.peek("logging_steps")).value_or(0) >= 1)
      pass(own_.steps_per_print, "logging_steps");
    Json trackers;
    for (const std::string& tracker : arguments_.take_list("report_to")) {
      tracker == "tensorboard" || tracker == "all" ? set(own_.tensorboard, "report_to", true)
                                                   : trackers.push_back(tracker);
    }
    set(own_.report_to, "report_to", trackers);
  }

  const RunConfig& own_ = declared_settings();
  TrainerArguments& arguments_;
  Document& config_;
  Log& log_;
  bool has_optimizer_;  // in the DeepSpeed config
  bool has_scheduler_;
  std::string objective_;
  Translation result_;
};

}  // namespace

Translation translate(TrainerArguments& arguments, Document& config, Log& log) {
  return Translator(arguments, config, log).run();
}

std::set<std::string> apply_defaults(const Translation& translation, Document& config, Log& log) {
  const RunConfig& own = declared_settings();
  std::set<std::string> decided;
  for (const AnySetting* setting : own.all()) {
    const char* flag = setting->flag().name;
    if (is_decided(config.value(setting->key())) ||
        (flag != nullptr && is_decided(config.value(flag_key(flag)))))
      decided.insert(setting->key());
  }
  if (decided.contains(own.max_steps.key())) decided.insert(own.epochs.key());
  std::set<std::string> keys;
  std::vector<std::string> listed;
  for (const auto& [key, value, as_argument] : translation.defaults) {
    if (decided.contains(key)) continue;
    config.set(key, value);
    keys.insert(key);
    if (!as_argument.empty()) listed.push_back(as_argument);
  }
  std::string note = "the run is given in the Trainer's arguments, as " +
                     as_typed(config.value(own.objective.key()));
  if (!listed.empty()) {
    note +=
        formatted(", so {}it has TRL's defaults: {}",
                  decided.contains(own.resume.key()) ? "unless a checkpoint records others, " : "",
                  join(listed));
  }
  log.note(note);
  return keys;
}

}  // namespace zerotrain
