// One function for each model family; registry.cpp lists them by `model_type`. Defaults are
// those of the family's config class in transformers.
#pragma once

#include "models/families/common.h"

namespace zerotrain {

Architecture deepseek_v3(const ModelConfig& given);
Architecture gemma2(const ModelConfig& given);
Architecture gemma3(const ModelConfig& given);
Architecture gemma4(const ModelConfig& given);
Architecture gemma4_unified(const ModelConfig& given);
Architecture glm4_moe(const ModelConfig& given);
Architecture glm4_moe_lite(const ModelConfig& given);
Architecture gpt2(const ModelConfig& config);
Architecture gpt_neox(const ModelConfig& config);
Architecture gpt_oss(const ModelConfig& given);
Architecture gptj(const ModelConfig& config);
Architecture granite(const ModelConfig& config);
Architecture lfm2(const ModelConfig& given);
Architecture llama(const ModelConfig& config);
Architecture minimax_m2(const ModelConfig& given);
Architecture ministral3(const ModelConfig& given);
Architecture mistral(const ModelConfig& given);
Architecture mixtral(const ModelConfig& given);
Architecture nemotron_h(const ModelConfig& given);
Architecture olmo3(const ModelConfig& given);
Architecture phi3(const ModelConfig& given);
Architecture qwen2(const ModelConfig& given);
Architecture qwen3(const ModelConfig& given);
Architecture qwen3_5(const ModelConfig& given);
Architecture qwen3_5_moe(const ModelConfig& given);
Architecture qwen3_moe(const ModelConfig& given);
Architecture smollm3(const ModelConfig& given);

// Multimodal families, of which only the language model is read.
Architecture mistral3(const ModelConfig& config);
Architecture qwen3_vl(const ModelConfig& config);
Architecture qwen3_vl_moe(const ModelConfig& config);
Architecture multimodal_gemma3(const ModelConfig& config);
Architecture multimodal_gemma4(const ModelConfig& config);
Architecture multimodal_gemma4_unified(const ModelConfig& config);
Architecture multimodal_qwen3_5(const ModelConfig& config);
Architecture multimodal_qwen3_5_moe(const ModelConfig& config);

// What Llama's descendants share. It has no biases, and leaves RoPE to its caller.
Architecture llama_like(const ModelConfig& config);
// The sizes and settings under GPT-2's keys, which GPT-J has too.
Architecture gpt2_like(const ModelConfig& config);
// What Gemma 2, 3 and 4 share.
Architecture gemma_like(const ModelConfig& config);
// A dense model with DeepSeek-V3's attention.
Architecture with_latent_attention(const ModelConfig& config);
// Gives DeepSeek-V3's MoE to the layers that are sparse, which by default are those from
// `first_k_dense_replace` on.
void add_deepseek_experts(const ModelConfig& config, Architecture& model,
                          const ByLayer& is_sparse = nullptr);
void name_experts_as_mixtral(ModuleNames& names);

}  // namespace zerotrain
