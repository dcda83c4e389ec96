"""Writes bf16 safetensors for a folder's config.json, without holding the model in memory."""

import json
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import torch
import transformers


def write_random_values(file: BinaryIO, shapes: list[list[int]]) -> None:
    pool = (0.02 * torch.randn(1 << 24)).bfloat16().view(torch.int16).numpy()
    for index, shape in enumerate(shapes):
        count = math.prod(shape)
        if len(shape) == 1:
            file.write(torch.ones(count).bfloat16().view(torch.int16).numpy())
            continue
        for done in range(0, count, 1 << 23):
            start = (index * 7919 + done // 1021) % (1 << 23)
            file.write(pool[start : start + min(count - done, 1 << 23)])


def write_weights(folder: Path, dummy: bool = False) -> int:
    """Returns the weights' size. They are random, or if `dummy` a hole that takes no disk."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    header: dict[str, Any] = {}
    end = 0
    for name, tensor in model.named_parameters():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if dummy:
            file.truncate(file.tell() + end)
        else:
            write_random_values(file, [entry["shape"] for entry in header.values()])
    return end
