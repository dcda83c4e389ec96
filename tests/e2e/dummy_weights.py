"""Models of real sizes that take no disk, for simulated GPUs that skip the arithmetic."""

import json
import struct

import torch
import transformers


def shape(family, vocabulary, hidden_size, mlp, layers, heads, kv_heads, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden_size, "intermediate_size": mlp}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return family, sizes | {"num_hidden_layers": layers, "max_position_embeddings": 1 << 19} | more


A3B = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
# The shapes of Qwen2.5, Qwen3, Qwen3.5, Llama 3, Mistral and Gemma 2, some with fewer layers.
SHAPES = {
    "0.5b": shape("qwen2", 151936, 896, 4864, 24, 14, 2, tie_word_embeddings=True),
    "1b": shape("llama", 128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),
    "1.5b": shape("qwen2", 151936, 1536, 8960, 28, 12, 2, tie_word_embeddings=True),
    "1.7b": shape("qwen3", 151936, 2048, 6144, 28, 16, 8, head_dim=128, tie_word_embeddings=True),
    "2b-softcap": shape("gemma2", 256000, 2304, 9216, 6, 8, 4, head_dim=256),
    "3b": shape("qwen2", 151936, 2048, 11008, 36, 16, 2, tie_word_embeddings=True),
    "7b-window": shape("mistral", 32000, 4096, 14336, 4, 32, 8, sliding_window=4096),
    "8b": shape("llama", 128256, 4096, 14336, 32, 32, 8),
    "qwen3-8b": shape("qwen3", 151936, 4096, 12288, 36, 32, 8, head_dim=128),
    "8b-short": shape("llama", 128256, 4096, 14336, 4, 32, 8),
    "8b-two-layers": shape("llama", 1024, 4096, 14336, 2, 32, 8),
    "odd-vocabulary": shape("llama", 50257, 768, 3072, 2, 12, 12, tie_word_embeddings=True),
    "a3b-short": shape("qwen3_moe", 151936, 2048, 6144, 4, 32, 4, num_experts=128, **A3B),
    "a3b-two-layers": shape("qwen3_moe", 151936, 2048, 6144, 2, 32, 4, num_experts=128, **A3B),
    "a3b-layers": shape("qwen3_moe", 1024, 2048, 6144, 4, 32, 4, num_experts=128, **A3B),
    "a3b": shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, num_experts=128, **A3B),
    "32b": shape("qwen3", 151936, 5120, 25600, 64, 64, 8, head_dim=128),
    "70b": shape("llama", 128256, 8192, 28672, 80, 64, 8),
    "oss-20b": shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, num_local_experts=32, head_dim=64),
    "a3b-few-experts": shape("qwen3_moe", 151936, 2048, 6144, 4, 32, 4, num_experts=16, **A3B),
    "8x7b-one-layer": shape("mixtral", 1024, 4096, 14336, 1, 32, 8),
    "27b-short": shape("qwen3_5_text", 248320, 5120, 17408, 4, 24, 4, linear_num_value_heads=48),
    "hybrid-short": shape("qwen3_5_text", 32768, 4096, 12288, 4, 16, 4),
}


def write_dummy_model(folder, name, **changes):
    """Writes a model whose weights file is sparse: it reads as zeros and takes no disk."""
    family, settings = SHAPES[name]
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    header, end = {}, 0
    for tensor, parameter in model.named_parameters():
        offsets = [end, end := end + 2 * parameter.numel()]
        header[tensor] = {"dtype": "BF16", "shape": parameter.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return folder
