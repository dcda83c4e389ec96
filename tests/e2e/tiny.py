"""Tiny models whose sizes do not divide evenly among ranks, and data with the awkward cases."""

import copy
import random

import torch
import transformers

VOCABULARY = 131
GLOBAL_BATCH = 36  # divides by 1 to 4 ranks times accumulation 1 and 3

LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {
    "vocab_size": VOCABULARY,
    "n_embd": 35,
    "n_head": 5,
    "n_layer": 2,
    "n_inner": 67,
    "n_positions": 64,
    "attn_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}

YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2,
    "beta_slow": 0.25,
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.7, 2.5],
    "long_factor": [3.0, 5.0, 9.0],
}
# The sliding windows and the soft caps are small enough to change the loss. Where a model has one
# key-value head, two tensor-parallel ranks share it.
SLIDING = LLAMA | {"sliding_window": 7}
GEMMA = SLIDING | {"head_dim": 8, "query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0}
PHI3 = SLIDING | {"hidden_size": 48, "num_attention_heads": 4, "pad_token_id": 5}
NEOX = {k: v for k, v in LLAMA.items() if k != "num_key_value_heads"} | {
    "hidden_size": 48,
    "num_attention_heads": 3,
}
# For the head sizes of real models, which have attention kernels of their own on a GPU.
REAL_HEADS = LLAMA | {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 2}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
MIXTRAL = SLIDING | {"num_local_experts": 5, "intermediate_size": 29, "num_hidden_layers": 2}
QWEN3_MOE = LLAMA | EXPERTS | {"head_dim": 8}
# Sizes that a GPU's grouped matmul takes.
ALIGNED = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
# Normalising a vector that is nearly zero makes training chaotic: transformers' own run then
# diverges if a weight changes in its last bit. See also `adjust`.
STEADY = {"rms_norm_eps": 1e-2}
HYBRID = (
    LLAMA
    | STEADY
    | {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 7,
        "linear_value_head_dim": 5,
    }
)
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 19}
MINISTRAL = LLAMA | {
    "head_dim": 8,
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
}
GEMMA4 = (
    SLIDING
    | STEADY
    | {
        "head_dim": 8,
        "global_head_dim": 16,
        "final_logit_softcapping": 2.0,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    }
)
GEMMA4_SHARING = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["full_attention", "sliding_attention"] * 2 + ["full_attention"],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 11,
}
GEMMA4_MOE = GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 3}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_UNIFIED = {k: v for k, v in GEMMA4.items() if not k.endswith("per_layer_input")}
# A token chooses its 3 experts within 2 of the 3 groups.
SIGMOID_EXPERTS = {"n_routed_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
SIGMOID_EXPERTS |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
LATENT = LLAMA | SIGMOID_EXPERTS | {"num_attention_heads": 5, "num_key_value_heads": 5}
LATENT |= {"q_lora_rank": 13, "kv_lora_rank": 11, "qk_nope_head_dim": 7, "qk_rope_head_dim": 4}
DEEPSEEK = LATENT | {"v_head_dim": 6, "first_k_dense_replace": 1, "n_shared_experts": 2}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
MAMBA = {k: v for k, v in LLAMA.items() if k != "num_hidden_layers"} | {
    "head_dim": 8,
    "layer_norm_epsilon": 1e-2,
    "n_groups": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 5,
    "ssm_state_size": 7,
    "chunk_size": 16,
    "time_step_min": 0.02,
    "time_step_max": 0.5,
}
GRANITE = LLAMA | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "tie_word_embeddings": True}
GRANITE |= {"residual_multiplier": 0.4, "attention_multiplier": 0.25}

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2, "head_dim": 8}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 54}
QWEN_TOWER |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4}


def multimodal(text, tower, **more):
    return {"text_config": text, "vision_config": tower, **more}


# name: (model_type, settings)
MODELS = {
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "llama-untied-biased": (
        "llama",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "pad_token_id": 5},
    ),
    "llama-64": ("llama", REAL_HEADS | {"head_dim": 64}),
    "llama-128": ("llama", REAL_HEADS | {"head_dim": 128}),
    "llama3-rope": ("llama", LLAMA | {"rope_parameters": LLAMA3_ROPE}),
    "llama-linear-rope": (
        "llama",
        LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "qwen2": (
        "qwen2",
        LLAMA | {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2},
    ),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 8, "num_key_value_heads": 1}),
    "qwen3-yarn-sliding": (
        "qwen3",
        SLIDING
        | {"head_dim": 16, "use_sliding_window": True, "max_window_layers": 1}
        | {"rope_parameters": YARN, "attention_bias": True},
    ),
    "mistral": ("mistral", SLIDING),
    "phi3": ("phi3", PHI3 | {"num_key_value_heads": 1}),
    "phi3-longrope": (
        "phi3",
        PHI3
        | {"num_key_value_heads": 4, "sliding_window": None, "rope_parameters": LONGROPE}
        | {"max_position_embeddings": 256, "original_max_position_embeddings": 64},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt-neox": ("gpt_neox", NEOX),
    "gpt-neox-sequential": ("gpt_neox", NEOX | {"use_parallel_residual": False, "rotary_pct": 0.5}),
    "gptj": ("gptj", GPT2 | {"n_embd": 50, "rotary_dim": 6}),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": 5}),
    "ministral3": ("ministral3", MINISTRAL),
    "mixtral": ("mixtral", MIXTRAL),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [1]}),
    "qwen3-moe-aligned": (
        "qwen3_moe",
        QWEN3_MOE | ALIGNED | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gpt-oss": ("gpt_oss", MIXTRAL | {"head_dim": 8, "num_experts_per_tok": 2}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "gemma4": ("gemma4_text", GEMMA4_SHARING),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "olmo3": (
        "olmo3",
        SLIDING
        | {"num_key_value_heads": 1, "rope_scaling": YARN, "attention_bias": True}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "granite": ("granite", GRANITE),
    "minimax-m2": (
        "minimax_m2",
        LLAMA
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 29}
        | {"head_dim": 8, "partial_rotary_factor": 0.5},
    ),
    "glm4-moe": (
        "glm4_moe",
        LLAMA | SIGMOID_EXPERTS | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        LATENT
        | {"v_head_dim": 14, "q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    ),
    "lfm2": (
        "lfm2",
        LLAMA | {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 7},
    ),
    "nemotron-h": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M-*M", "use_bias": True}),
    "nemotron-h-moe": (
        "nemotron_h",
        MAMBA
        | SIGMOID_EXPERTS
        | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 19},
    ),
    "multimodal-gemma3": (
        "gemma3",
        multimodal(GEMMA | {"final_logit_softcapping": None}, TOWER, mm_tokens_per_image=4),
    ),
    "multimodal-gemma4": ("gemma4", multimodal(GEMMA4_MOE, GEMMA4_TOWER)),
    "multimodal-gemma4-unified": ("gemma4_unified", multimodal(GEMMA4_UNIFIED, None)),
    "multimodal-mistral3": (
        "mistral3",
        multimodal(
            MINISTRAL | {"model_type": "ministral3"},
            TOWER,
            tie_word_embeddings=False,
            image_token_index=VOCABULARY,
        ),
    ),
    "multimodal-qwen3-vl": ("qwen3_vl", multimodal(LLAMA | {"head_dim": 8}, QWEN_TOWER)),
    "multimodal-qwen3-vl-moe": ("qwen3_vl_moe", multimodal(QWEN3_MOE, QWEN_TOWER)),
    "multimodal-qwen3.5": ("qwen3_5", multimodal(HYBRID, QWEN_TOWER, tie_word_embeddings=True)),
    "multimodal-qwen3.5-moe": ("qwen3_5_moe", multimodal(HYBRID_MOE, QWEN_TOWER)),
    "gpt2": ("gpt2", GPT2),
    "gpt2-variant": (
        "gpt2",
        GPT2
        | {
            "scale_attn_by_inverse_layer_idx": True,
            "activation_function": "gelu",
            "tie_word_embeddings": False,
        },
    ),
}


def has_experts(name):
    return "experts" in str(MODELS[name])


def auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def adjust(name, values, model_type):
    if "inv_freq" in name or not values.is_floating_point():
        return
    if values.dim() == 1 or name.endswith("proj_bias"):  # at 0 or 1, a swap would not show
        values += 0.1 * torch.randn_like(values)
    if name.endswith("gate_up_proj_bias"):  # past the activation's limit
        values *= 40
    if name.endswith("A_log"):  # or the state would be forgotten within a token
        values -= 4
    if name.endswith("q_norm.weight") and "gemma4" in model_type:  # its attention is not scaled
        values *= 0.2


def make_model(name, seed=0, **changes):
    model_type, settings = MODELS[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    model = auto_class(config).from_config(config)
    for tensor, values in [*model.named_parameters(), *model.named_buffers()]:
        adjust(tensor, values.detach(), model_type)
    return model


def make_samples():
    """Two full batches and one of two samples, which is fewer than the ranks. The first half of the
    second batch has no target, so that some ranks' tokens are all masked."""
    rng = random.Random(0)
    samples = []
    for index in range(2 * GLOBAL_BATCH + 2):
        ids = [rng.randrange(VOCABULARY) for _ in range(1 if index == 3 else rng.randint(4, 40))]
        labels = [token if rng.random() < 0.8 else -100 for token in ids]
        if GLOBAL_BATCH <= index < 1.5 * GLOBAL_BATCH:
            labels = [-100] * len(ids)
        samples.append({"input_ids": ids, "labels": labels})
    return samples
