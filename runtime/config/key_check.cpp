#include "runtime/config/key_check.h"

#include <array>
#include <set>
#include <sstream>

#include "runtime/config/inheritance.h"

namespace zerotrain {
namespace {

// The keys that are not in the table of settings. A name may stand for a whole section.
struct KeyGroup {
  Support support;
  const char* section;
  const char* names;
};

constexpr auto kKeyGroups = std::to_array<KeyGroup>({
    {Support::kNoEffect, "",
     "aio autotuning checkpoint comet comms_logger compile "
     "datastates_ckpt disable_allgather dump_state flops_profiler gradient_predivide_factor "
     "graph_harvesting hybrid_engine log_level memory_breakdown nebula prescale_gradients "
     "sparse_gradients timers use_data_before_expert_parallelism "
     "vocabulary_size weight_quantization zero_allow_untested_optimizer "
     "zero_force_ds_cpu_optimizer data_parallel_size seq_parallel_communication_data_type "
     "fp16.auto_cast fp16.opt_level bf16.check_grad_overflow bf16.immediate_grad_update "
     "optimizer.legacy_fusion torch_autocast.lower_precision_safe_modules"},
    {Support::kNoEffect, "optimizer.params.",
     "capturable differentiable fused foreach set_grad_none fp32_optimizer_states"},
    {Support::kNoEffect, "zero_optimization.",
     "allgather_partitions contiguous_gradients elastic_checkpoint enable_sanity_checks "
     "ignore_unused_parameters leaf_module load_from_fp32_weights log_trace_cache_warnings "
     "memory_efficient_linear mics_hierarchical_params_gather overlap_comm "
     "override_module_apply pipeline_loading_checkpoint reduce_scatter round_robin_gradients "
     "save_muon_momentum_buffer_in_memory sub_group_size use_multi_rank_bucket_allreduce "
     "stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save "
     "stage3_max_reuse_distance stage3_model_persistence_threshold "
     "stage3_module_granularity_threshold stage3_param_persistence_threshold "
     "stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params "
     "cpu_offload_use_pin_memory"},
    {Support::kNoEffect, "zero_optimization.offload_optimizer.",
     "buffer_count ratio cpuadam_cores_perc pipeline_read pipeline_write "
     "fast_init super_offload"},
    {Support::kNoEffect, "zero_optimization.offload_param.", "buffer_count buffer_size max_in_cpu"},
    {Support::kNoEffect, "activation_checkpointing.",
     "partition_activations contiguous_memory_optimization number_checkpoints "
     "synchronize_checkpoint_boundary profile"},
    {Support::kNoEffect, "tensor_parallel.",
     "injection_policy_tuple replace_with_kernel_inject "
     "dtype tp_overlap_comm keep_module_on_host preset_model tp.tp_size partition_config.tp_size "
     "partition_config.strict_mode partition_config.lm_head_patterns "
     "partition_config.embedding_partition_dim"},
    {Support::kNoEffect, "expert_parallel.",
     "preset_model moe_layer_pattern expert_pattern router_pattern expert_w1 expert_w2 expert_w3 "
     "num_experts_attr top_k_attr has_shared_experts shared_experts_pattern "
     "shared_experts_gate_pattern use_grouped_mm disable_triton_grouped_mm combine_impl "
     "expert_tensor_parallel_size validate_folding_routing"},

    {Support::kRefused, "",
     "amp compression_training quantize_training progressive_layer_drop "
     "curriculum_learning data_efficiency dataloader_drop_last elasticity sparse_attention "
     "pipeline gradient_allreduce_op "
     "fp16.fp16_master_weights_and_grads optimizer.params.amsgrad optimizer.params.maximize "
     "optimizer.params.max_grad_norm"},
    {Support::kRefused, "zero_optimization.", "zenflow legacy_stage1"},
    {Support::kRefused, "expert_parallel.",
     "route_norm route_scale routed_scaling_factor score_apply score_func top_k num_expert_groups "
     "num_limited_groups load_balance_coeff"},

    {Support::kWithout, "zero_optimization.",
     "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
     "zeropp_loco_param zero_hpz_partition_size"},
});

// An unknown key in one of these sections is an error: the section is zerotrain's own, or DeepSpeed
// rejects unknown keys in it too.
constexpr auto kCheckedSections =
    std::to_array<std::string_view>({"zerotrain.", "zero_optimization.", "fp16.", "bf16.",
                                     "tensor_parallel.", "tensorboard.", "csv_monitor.", "wandb."});

// The names that transformers' Trainer, TRL, PEFT and the trainers built on them give our settings.
constexpr auto kOtherNames = std::to_array<std::pair<const char*, const char*>>({
    {"optimizer.params.lr", "learning_rate"},
    {"optimizer.params.betas", "adam_beta1 adam_beta2"},
    {"optimizer.params.eps", "adam_epsilon"},
    {"optimizer.type", "optim"},
    {"scheduler.type", "lr_scheduler lr_scheduler_type"},
    {"gradient_clipping", "max_grad_norm clip_grad grad_clip"},
    {"train_batch_size", "batch_size global_batch_size"},
    {"train_micro_batch_size_per_gpu", "per_device_train_batch_size micro_batch_size"},
    {"fp16.enabled", "float16"},
    {"zero_optimization.stage", "stage zero_stage"},
    {"zerotrain.warmup_steps", "warmup_ratio"},
    {"zerotrain.epochs", "epoch num_epochs num_train_epochs"},
    {"zerotrain.seq_len", "max_length max_seq_length sequence_len cutoff_len"},
    {"zerotrain.dtype", "torch_dtype"},
    {"zerotrain.model", "model_name_or_path base_model"},
    {"zerotrain.revision", "model_revision"},
    {"zerotrain.data", "dataset_name train_file"},
    {"zerotrain.reward", "reward_funcs"},
    {"zerotrain.max_new_tokens", "max_completion_length"},
    {"zerotrain.teacher", "teacher_model teacher_model_name_or_path"},
    {"zerotrain.lora_rank", "lora lora_r use_lora use_peft lora_config peft_config"},
    {"zerotrain.lora_targets", "target_modules lora_target_modules"},
    {"zerotrain.modules_to_save", "lora_modules_to_save"},
    {"zerotrain.quantize_base", "load_in_4bit"},
});

std::string last_name_of(const std::string& key) { return key.substr(key.rfind('.') + 1); }

// The "decisive" keys: those of the settings that change a run's results. The ZeRO stage counts
// too, since a run whose stage is ignored needs many times the memory.
const std::set<std::string>& decisive_keys() {
  static const std::set<std::string> kKeys = [] {
    const RunConfig& table = declared_settings();
    std::set<std::string> keys;
    for (const AnySetting* setting : table.all()) {
      if (!changes_results(*setting) && setting != &table.stage) continue;
      keys.insert(setting->key());
      if (const char* flag = setting->flag().name) keys.insert(flag_key(flag));
    }
    return keys;
  }();
  return kKeys;
}

// Whether `key` is a decisive key, or a section that holds one.
bool is_decisive(const std::string& key) {
  const auto within = decisive_keys().lower_bound(key + '.');
  return decisive_keys().contains(key) ||
         (within != decisive_keys().end() && within->starts_with(key + '.'));
}

// The decisive key that `name` probably means, whichever section it was written in. A short name
// must match exactly, since it is close to too many others.
std::optional<std::string> decisive_key_named(const std::string& name) {
  static const std::map<std::string, std::string> kByName = [] {
    std::map<std::string, std::string> by_name;
    for (const std::string& key : decisive_keys()) by_name.emplace(last_name_of(key), key);
    for (const char* of_any_section : {"enabled", "type"}) by_name.erase(of_any_section);
    for (const auto& [key, names] : kOtherNames) {
      for (const std::string& other : split(names, ' ')) by_name[other] = key;
    }
    return by_name;
  }();
  constexpr size_t kLongName = 8;
  std::vector<std::string> names;
  names.reserve(kByName.size());
  for (const auto& [known, key] : kByName) names.push_back(known);
  const auto found = kByName.find(name.size() < kLongName ? lowercase(name)
                                                          : nearest_word(name, names).value_or(""));
  return found == kByName.end() ? std::nullopt : std::optional(found->second);
}

bool is_switched_on(const std::string& key, const Json& value) {
  if (value.is_object() && value.contains("enabled")) return is_switched_on(key, value["enabled"]);
  if (key.ends_with("hpz_partition_size")) return value.is_number() && value > 1;
  const std::string word = lowercase(as_typed(value));
  // These keys override the model's own routing, unless they say what every supported model does.
  if (key.starts_with("expert_parallel.") && !key.ends_with(".enabled")) {
    const bool is_factor = key.ends_with("route_scale") || key.ends_with("scaling_factor");
    return is_factor ? value != 1 && word != "auto"
                     : word != "auto" && word != "post" && word != "softmax";
  }
  constexpr std::array kOff = {"false", "0", "0.0", "none", "auto", "mean", "avg"};
  return !value.empty() && std::ranges::find(kOff, word) == kOff.end();
}

class KeyChecker {
 public:
  KeyChecker(const Document& config, Log& log) : config_(config), log_(log), keys_(known_keys()) {
    if (!has_known_type(table_.scheduler_type)) return;
    const Json& type = config.value(table_.scheduler_type.key());
    for (const AnySetting* setting : table_.all()) {
      if (setting->key().starts_with(table_.scheduler.key()) && is_decided(type) &&
          !setting->is_parameter_of(as_typed(type)))
        keys_.erase(setting->key());
    }
  }

  void check_section(const std::string& prefix, const Json& section) {
    for (const auto& [name, value] : section.items()) {
      const std::string key = prefix + name;
      if (value.is_null() || name.starts_with('_')) continue;  // "_comment" and the like
      if (key == "expert_parallel" && !is_switched_on(key, value)) continue;
      if (const auto known = keys_.find(key);
          known != keys_.end() && name.find('.') == std::string::npos) {
        check_known(key, known->second, value);
      } else if (names_under(key + ".").empty()) {
        report_unknown(prefix, name, value);
      } else if (value.is_object()) {
        check_section(key + ".", value);
      } else if (value != "auto") {
        no_section_ = key;
      }
    }
  }

  // Reports all unknown keys in one error, since a file of another trainer's arguments has many.
  void refuse_unknown_keys() const {
    constexpr size_t kMostListed = 20;
    std::vector<std::string> parts;
    for (auto [source, keys] : unknown_) {
      const size_t count = keys.size();
      keys.resize(std::min(count, kMostListed));
      if (keys.size() < count) keys.emplace_back("and more");
      parts.push_back(formatted("{} has {}: {}", source,
                                counted(static_cast<int64_t>(count), "unknown key"), join(keys)));
    }
    if (!parts.empty())
      throw InputError("{}. Correct or remove each; `zerotrain keys` lists all keys",
                       join(parts, "; "));
    if (no_section_) config_.reject(*no_section_, "it must be a section, in braces");
  }

  void list_hints() const {
    if (!hints_.empty()) log_.note("these settings have no effect in zerotrain: " + join(hints_));
    if (!left_out_.empty())
      log_.note(
          formatted("running without ZeRO++ ({}): weights and gradients are communicated "
                    "unquantised, across all ranks",
                    join(left_out_)));
  }

  const std::string& parameter_error() const { return parameter_error_; }

 private:
  void check_known(const std::string& key, Support support, const Json& value) {
    if (support == Support::kNoEffect) hints_.push_back(last_name_of(key));
    if (support == Support::kWithout && is_switched_on(key, value))
      left_out_.push_back(last_name_of(key));
    if (support == Support::kRefused && is_switched_on(key, value)) {
      config_.reject(
          key,
          formatted("zerotrain does not implement this setting. Remove it, or add --set {}=null",
                    key));
    }
  }

  std::vector<std::string> names_under(const std::string& prefix) const {
    std::vector<std::string> names;
    for (auto entry = keys_.lower_bound(prefix);
         entry != keys_.end() && entry->first.starts_with(prefix); ++entry) {
      names.push_back(entry->first.substr(prefix.size(),
                                          entry->first.find('.', prefix.size()) - prefix.size()));
    }
    return names;
  }

  bool has_known_type(const AnySetting& type) const {
    const Json& given = config_.value(type.key());
    return !is_decided(given) ||
           std::ranges::count(type.rules().choices, lowercase(as_typed(given)), lowercase) > 0;
  }

  // The key that an unknown name probably means; empty if no key is close.
  std::string key_meant_by(const std::string& prefix, const std::string& name) const {
    if (keys_.contains(prefix + name)) return prefix + name;
    if (const auto nearest = nearest_word(name, names_under(prefix))) return prefix + *nearest;
    if (const auto decisive = decisive_key_named(last_name_of(name))) return *decisive;
    std::vector<std::string> elsewhere;
    for (const auto& [key, support] : keys_) {
      if (last_name_of(key) == name) elsewhere.push_back(key);
    }
    return elsewhere.size() == 1 ? elsewhere.front() : "";
  }

  void report_unknown(const std::string& prefix, const std::string& name, const Json& value) {
    const std::string key = prefix + name;
    const std::string meant = key_meant_by(prefix, name);
    const std::string advice = meant == key ? "nested sections in place of the dots" : meant;
    const bool is_parameter = prefix == "optimizer.params." || prefix == "scheduler.params.";
    if (is_parameter) {
      const AnySetting& type =
          prefix.starts_with("optimizer") ? table_.optimizer_type : table_.scheduler_type;
      // An unknown type is refused, and what its parameters are does not matter.
      if (has_known_type(type)) note_unknown_parameter(prefix, name, advice);
      return;
    }
    const auto holds_it = [&](std::string_view section) { return key.starts_with(section); };
    if (config_.is_imposed(key) || is_decisive(meant) ||
        std::ranges::any_of(kCheckedSections, holds_it))
      return refuse(key, advice);
    look_for_settings_in(key, value);
    log_.warning(formatted("{}: the key {} is unknown and is ignored{}",
                           config_.origin_of(key).file, key,
                           advice.empty() ? "" : formatted("; did you mean {}?", advice)));
  }

  // Refuses decisive settings inside an unknown section, as in {"training": {"learning_rate":
  // 1e-5}}.
  void look_for_settings_in(const std::string& unknown_key, const Json& section) {
    if (!section.is_object()) return;
    for (const auto& [name, value] : section.items()) {
      const std::string key = formatted("{}.{}", unknown_key, name);
      const std::optional<std::string> meant = decisive_key_named(name);
      meant && !value.is_null() ? refuse(key, *meant) : look_for_settings_in(key, value);
    }
  }

  // Records an unknown key for the error. Its value is not shown, since it may be a secret.
  void refuse(const std::string& key, const std::string& advice) {
    unknown_[config_.is_imposed(key) ? "--set" : config_.origin_of(key).file].push_back(
        advice.empty() ? key : formatted("{} (did you mean {}?)", key, advice));
  }

  void note_unknown_parameter(const std::string& prefix, const std::string& name,
                              const std::string& advice) {
    std::vector<std::string> names = names_under(prefix);
    std::erase_if(names,
                  [&](const auto& own) { return keys_.at(prefix + own) != Support::kHonoured; });
    const std::string key = prefix + name;
    parameter_error_ = config_.origin_of(key).complaint(
        key, config_.value(key),
        formatted(
            "there is no such parameter. {}Remove it, or use one that the type takes, among {}",
            advice.empty() ? "" : formatted("Did you mean {}? ", advice), alternatives(names)));
  }

  const RunConfig& table_ = declared_settings();
  const Document& config_;
  Log& log_;
  std::map<std::string, Support> keys_;
  std::vector<std::string> hints_;
  std::vector<std::string> left_out_;
  std::map<std::string, std::vector<std::string>> unknown_;  // by source: the file, or --set
  std::optional<std::string> no_section_;
  std::string parameter_error_;
};

void rename(Document& config, const std::string& old_key, const std::string& key,
            const Json& value) {
  if (!config.value(key).is_null())
    config.reject(old_key, formatted("it is an old name of {}; keep only one", key));
  config.set(key, value);
  config.erase(old_key);
}

}  // namespace

const std::map<std::string, Support>& known_keys() {
  static const std::map<std::string, Support> kKeys = [] {
    std::map<std::string, Support> keys;
    for (const KeyGroup& group : kKeyGroups) {
      std::istringstream names(group.names);
      for (std::string name; names >> name;) keys[group.section + name] = group.support;
    }
    for (const AnySetting* setting : declared_settings().all()) {
      if (setting->type() != Type::kSection) keys[setting->key()] = Support::kHonoured;
      if (const char* flag = setting->flag().name) keys[flag_key(flag)] = Support::kHonoured;
    }
    return keys;
  }();
  return kKeys;
}

std::string current_key_name(const std::string& key) {
  const std::string zero = "zero_optimization.";
  if (key == "bfloat16" || key.starts_with("bfloat16."))
    return "bf16" + key.substr(std::string_view("bfloat16").size());
  if (key == zero + "stage3_gather_fp16_weights_on_model_save")
    return zero + "stage3_gather_16bit_weights_on_model_save";
  if (key.starts_with("zerotrain.")) return flag_key(key.substr(key.find('.') + 1));
  if (key.starts_with(zero)) {
    std::string prefixed = zero + "stage3_" + key.substr(zero.size());
    if (known_keys().contains(prefixed)) return prefixed;
  }
  return key;
}

void rename_old_keys(Document& config) {
  if (const Json zero = config.value("zero_optimization"); zero.is_boolean()) {
    config.set("zero_optimization", {{"stage", zero == true ? 1 : 0}});
    if (is_decided(config.value("allgather_size"))) {
      rename(config, "allgather_size", "zero_optimization.allgather_bucket_size",
             config.value("allgather_size"));
    }
  }
  for (const auto& [old_name, section] :
       {std::pair("cpu_offload", "offload_optimizer"), {"cpu_offload_param", "offload_param"}}) {
    const std::string old_key = formatted("zero_optimization.{}", old_name);
    if (is_switched_on(old_key, config.value(old_key))) {
      rename(config, old_key, formatted("zero_optimization.{}.device", section), "cpu");
    }
    config.erase(old_key);
  }
  for (const std::string section : {"", "zero_optimization", "zerotrain"}) {
    const Json entries = config.value(section);
    if (!entries.is_object()) continue;
    for (const auto& [name, value] : entries.items()) {
      const std::string key = section.empty() ? name : formatted("{}.{}", section, name);
      if (const std::string current = current_key_name(key); current != key)
        rename(config, key, current, value);
    }
  }
}

std::string check_keys(const Document& config, Log& log) {
  KeyChecker checker(config, log);
  checker.check_section("", config.root());
  checker.refuse_unknown_keys();
  checker.list_hints();
  return checker.parameter_error();
}

}  // namespace zerotrain
