#include "runtime/config/trainer/table.h"

#include <array>

#include "core/text.h"

namespace zerotrain {
namespace {

using enum TrainerArgument::Use;

struct ArgumentRow {
  TrainerArgument::Use use;
  const char* names;
  const char* detail = "";
};

// The names are those of transformers 4 and 5, and of TRL up to 1.20. A few are from the scripts of
// open-r1, the Alignment Handbook and transformers' own examples.
constexpr auto kArgumentRows = std::to_array<ArgumentRow>({
    {kAsIs, "model_name_or_path", "zerotrain.model"},
    {kAsIs, "output_dir", "zerotrain.output"},
    {kAsIs, "learning_rate", "optimizer.params.lr"},
    {kAsIs, "weight_decay", "optimizer.params.weight_decay"},
    {kAsIs, "adam_epsilon", "optimizer.params.eps"},
    {kAsIs, "max_grad_norm", "gradient_clipping"},
    {kAsIs, "seed", "zerotrain.seed"},
    {kAsIs, "save_total_limit", "zerotrain.keep_last"},
    {kAsIs, "eos_token", "zerotrain.eos_token"},
    {kAsIs, "chat_template_path", "zerotrain.chat_template"},
    {kAsIs, "chat_template_kwargs", "zerotrain.chat_template_kwargs"},
    {kAsIs, "system_prompt", "zerotrain.system"},
    {kAsIs, "teacher_model_name_or_path", "zerotrain.teacher"},
    {kAsIs, "max_completion_length max_new_tokens", "zerotrain.max_new_tokens"},
    {kAsIs, "num_generations", "zerotrain.num_generations"},
    {kAsIs, "num_iterations", "zerotrain.num_iterations"},
    {kAsIs, "temperature", "zerotrain.temperature"},
    {kAsIs, "top_k", "zerotrain.top_k"},
    {kAsIs, "top_p", "zerotrain.top_p"},
    {kAsIs, "min_p", "zerotrain.min_p"},
    {kAsIs, "repetition_penalty", "zerotrain.repetition_penalty"},
    {kAsIs, "epsilon", "zerotrain.epsilon"},
    {kAsIs, "epsilon_high", "zerotrain.epsilon_high"},

    {kTranslated, "deepspeed", "--config"},
    {kTranslated, "model_revision", "--revision"},
    {kTranslated,
     "dataset_name dataset_config dataset_config_name dataset_train_split datasets dataset_mixture "
     "train_file",
     "--data"},
    {kTranslated, "dataset_test_split validation_file test_split_size",
     "--eval-data, --eval-split"},
    {kTranslated, "dataset_text_field dataset_prompt_column", "--columns"},
    {kTranslated, "chat_template", "--chat-template-text"},
    {kTranslated, "max_length max_seq_length block_size", "--seq-len, --cut-texts"},
    {kTranslated, "packing", "--packing"},
    {kTranslated, "assistant_only_loss completion_only_loss", "--train-on"},
    {kTranslated, "train_sampling_strategy shuffle_dataset", "--no-shuffle"},
    {kTranslated, "per_device_train_batch_size gradient_accumulation_steps steps_per_generation",
     "--micro-batch, --grad-accum"},
    {kTranslated, "num_train_epochs max_steps", "--epochs, --max-steps"},
    {kTranslated, "optim adam_beta1 adam_beta2", "optimizer"},
    {kTranslated, "lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio", "scheduler"},
    {kTranslated, "bf16 fp16 dtype torch_dtype", "--dtype"},
    {kTranslated, "use_cpu no_cuda", "--device"},
    {kTranslated, "gradient_checkpointing activation_offloading", "--recompute"},
    {kTranslated, "disable_dropout", "--no-dropout"},
    {kTranslated, "router_aux_loss_coef", "--router-aux-loss"},
    {kTranslated, "save_strategy save_steps", "--save-steps"},
    {kTranslated, "eval_strategy evaluation_strategy eval_steps", "--eval-steps"},
    {kTranslated, "load_best_model_at_end metric_for_best_model", "--keep-best"},
    {kTranslated, "resume_from_checkpoint ignore_data_skip", "--resume, --restart-data"},
    {kTranslated, "logging_steps", "steps_per_print"},
    {kTranslated, "report_to", "--report-to, tensorboard"},
    {kTranslated,
     "use_peft lora_r lora_alpha lora_dropout lora_target_modules lora_target_parameters "
     "lora_modules_to_save use_rslora",
     "--lora-rank and the other LoRA flags"},
    {kTranslated, "load_in_4bit", "--quantize-base"},
    {kTranslated, "loss_type beta", "--objective, --loss-type, --beta, --divergence"},
    {kTranslated, "reward_funcs reward_weights", "--reward, --reward-weights"},
    {kTranslated, "scale_rewards mask_truncated_completions log_completions",
     "the flags of these names"},

    {kNoEffect,
     "accelerator_config attn_implementation auto_find_batch_size batch_eval_metrics "
     "bf16_full_eval "
     "bnb_4bit_quant_storage cache_implementation cast_lm_head_to_fp32 data_seed "
     "dataloader_in_order "
     "dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers "
     "dataloader_pin_memory dataloader_prefetch_factor dataset_kwargs dataset_num_proc "
     "dataset_streaming "
     "ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters "
     "ddp_static_graph "
     "ddp_timeout debug disable_tqdm discopop_tau do_eval do_predict do_train "
     "ds3_gather_for_generation "
     "enable_jit_checkpoint entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target "
     "eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_packing "
     "eval_use_gather_object f_alpha_divergence_coef fp16_full_eval fsdp fsdp_config "
     "full_determinism "
     "gradient_checkpointing_kwargs greater_is_better group_by_length hub_always_push hub_model_id "
     "hub_private_repo hub_revision hub_strategy hub_token ignore_bias_buffers include_for_metrics "
     "include_num_input_tokens_seen include_tokens_per_second label_names length_column_name "
     "liger_kernel_config local_rank log_completions_hub_repo log_level log_level_replica "
     "log_multimodal "
     "log_on_each_node log_unique_prompts logging_dir logging_first_step logging_nan_inf_filter "
     "logging_strategy max_prompt_length num_completions_to_print num_generations_eval "
     "overwrite_cache overwrite_output_dir pad_to_multiple_of pad_token padding_free "
     "per_device_eval_batch_size precompute_ref_batch_size precompute_ref_log_probs "
     "prediction_loss_only preprocessing_num_workers project push_to_hub ref_model_mixup_alpha "
     "ref_model_sync_steps remove_unused_columns restore_callback_states_from_checkpoint run_name "
     "sapo_temperature_neg sapo_temperature_pos save_on_each_node save_only_model save_safetensors "
     "skip_memory_metrics streaming tf32 torch_compile torch_compile_backend torch_compile_mode "
     "torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id "
     "transformers_continuous_batching_config trust_remote_code use_bias_correction_kl "
     "use_bnb_nested_quant use_cache use_liger_kernel use_transformers_continuous_batching "
     "use_transformers_paged use_vllm vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos "
     "vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port "
     "vllm_importance_sampling_cap "
     "vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min "
     "vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_max_model_length "
     "vllm_mode "
     "vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout "
     "vllm_tensor_parallel_size"},

    {kOnlyDefault,
     "delta env generation_batch_size generation_kwargs ld_alpha loss_weights "
     "max_tool_calling_iterations "
     "model_init_kwargs off_policy_mask_threshold optim_args optim_target_modules "
     "parallelism_config "
     "reward_model_name_or_path teacher_model_init_kwargs teacher_model_revision "
     "vllm_structured_outputs_regex",
     "none"},
    {kOnlyDefault,
     "dataloader_drop_last load_in_8bit sync_ref_model use_adaptive_entropy use_dora use_weighting",
     "false"},
    {kOnlyDefault, "entropy_coef label_smoothing label_smoothing_factor neftune_noise_alpha", "0"},
    {kOnlyDefault, "lmbda top_entropy_quantile", "1"},
    {kOnlyDefault, "average_tokens_across_devices", "true"},
    {kOnlyDefault, "bnb_4bit_quant_type", "nf4"},
    {kOnlyDefault, "f_divergence_type", "reverse_kl"},
    {kOnlyDefault, "importance_sampling_level", "token"},
    {kOnlyDefault, "lora_task_type", "causal_lm"},
    {kOnlyDefault, "multi_objective_aggregation", "sum_then_normalize"},
    {kOnlyDefault, "packing_strategy", "bfd"},
    {kOnlyDefault, "truncation_mode", "keep_start"},
});

}  // namespace

const std::map<std::string, TrainerArgument>& trainer_table() {
  static const std::map<std::string, TrainerArgument> kTable = [] {
    std::map<std::string, TrainerArgument> table;
    for (const auto& [use, names, detail] : kArgumentRows) {
      for (const std::string& name : split(names, ' ')) table[name] = {use, detail};
    }
    return table;
  }();
  return kTable;
}

}  // namespace zerotrain
