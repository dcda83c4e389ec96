"""Tiny models whose sizes divide badly, and data with all the awkward cases."""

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

# name: (model_type, settings)
MODELS = {
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "llama-untied-biased": (
        "llama",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "pad_token_id": 5},
    ),
    "llama3-rope": ("llama", LLAMA | {"rope_parameters": LLAMA3_ROPE}),
    "llama-linear-rope": (
        "llama",
        LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "qwen2": (
        "qwen2",
        LLAMA | {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2},
    ),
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


def make_model(name, seed=0, **changes):
    model_type, settings = MODELS[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # at 0 or 1, a mixed-up bias or norm would not show
                parameter += 0.1 * torch.randn_like(parameter)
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
