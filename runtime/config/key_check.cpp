#include "runtime/config/key_check.h"

#include <array>
#include <sstream>

#include "runtime/config/run_config.h"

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
     "dtype tp_overlap_comm keep_module_on_host preset_model tp.tp_size partition_config.tp_size "
     "partition_config.strict_mode partition_config.lm_head_patterns "
     "partition_config.embedding_partition_dim"},

    {Support::kRefused, "",
     "amp compression_training quantize_training progressive_layer_drop "
     "curriculum_learning data_efficiency dataloader_drop_last elasticity sparse_attention "
     "pipeline expert_parallel sequence_parallel_size gradient_allreduce_op "
     "fp16.fp16_master_weights_and_grads optimizer.params.amsgrad optimizer.params.maximize "
     "optimizer.params.max_grad_norm"},
    {Support::kRefused, "zero_optimization.", "zenflow legacy_stage1"},

    {Support::kWithout, "zero_optimization.",
     "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients "
     "zeropp_loco_param zero_hpz_partition_size"},
});

bool is_switched_on(const std::string& key, const Json& value) {
  if (value.is_object() && value.contains("enabled")) return is_switched_on(key, value["enabled"]);
  if (key == "sequence_parallel_size" || key.ends_with("hpz_partition_size"))
    return value.is_number() && value > 1;
  const std::string word = lowercase(as_typed(value));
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
      if (const auto known = keys_.find(key);
          known != keys_.end() && name.find('.') == std::string::npos) {
        check_known(key, known->second, value);
      } else if (names_under(key + ".").empty()) {
        report_unknown(prefix, name);
      } else if (value.is_object()) {
        check_section(key + ".", value);
      } else if (value != "auto") {
        config_.reject(key, "it must be a section, in braces");
      }
    }
  }

  void list_hints() const {
    if (!hints_.empty()) log_.note("these settings have no effect in zerotrain: " + join(hints_));
    if (!left_out_.empty())
      log_.note(
          formatted("running without ZeRO++ ({}): weights and gradients travel in full precision, "
                    "among all ranks",
                    join(left_out_)));
  }

  const std::string& parameter_error() const { return parameter_error_; }

 private:
  void check_known(const std::string& key, Support support, const Json& value) {
    if (support == Support::kNoEffect) hints_.push_back(key.substr(key.rfind('.') + 1));
    if (support == Support::kWithout && is_switched_on(key, value))
      left_out_.push_back(key.substr(key.rfind('.') + 1));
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

  // Another type's parameters are not the cause of anything: that type is refused.
  bool is_parameter_of_known_type(const std::string& prefix) const {
    return (prefix == "optimizer.params." && has_known_type(table_.optimizer_type)) ||
           (prefix == "scheduler.params." && has_known_type(table_.scheduler_type));
  }

  void report_unknown(const std::string& prefix, const std::string& name) {
    std::string advice;
    if (const auto nearest = nearest_word(name, names_under(prefix))) advice = prefix + *nearest;
    for (const auto& [key, support] : keys_) {  // perhaps the right name, in the wrong section
      if (advice.empty() && (key == name || key.ends_with("." + name))) advice = key;
    }
    if (name.find('.') != std::string::npos) advice = "nested sections in place of the dots";
    if (is_parameter_of_known_type(prefix)) {
      std::vector<std::string> names = names_under(prefix);
      std::erase_if(names,
                    [&](const auto& own) { return keys_.at(prefix + own) != Support::kHonoured; });
      const std::string key = prefix + name;
      parameter_error_ = config_.origin_of(key).complaint(
          key, config_.value(key),
          formatted("there is no such parameter. {}Remove it, or use {}",
                    advice.empty() ? "" : formatted("Did you mean {}? ", advice),
                    alternatives(names)));
      return;
    }
    log_.warning(formatted("{}: the key {}{} is unknown and is ignored{}",
                           config_.origin_of(prefix).file, prefix, name,
                           advice.empty() ? "" : formatted("; did you mean {}?", advice)));
  }

  const RunConfig& table_ = declared_settings();
  const Document& config_;
  Log& log_;
  std::map<std::string, Support> keys_;
  std::vector<std::string> hints_;
  std::vector<std::string> left_out_;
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
  checker.check_section("", config.whole());
  checker.list_hints();
  return checker.parameter_error();
}

}  // namespace zerotrain
