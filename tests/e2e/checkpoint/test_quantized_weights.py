"""Weights in FP8 and MXFP4 load as transformers expands them, and are exported so."""

import json
import re

import oracle
import product
import pytest
import tiny
import torch
from product import TP
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def in_fp8(block):
    def encode(name, weight):
        if not re.search(r"_proj\.weight", name):
            return {name: weight}, weight
        codes = (100 * torch.randn(weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        grid = (
            [size // side for size, side in zip(weight.shape, block, strict=True)] if block else []
        )
        scales = (0.5 + torch.rand(grid)) / 1000
        stored = {name: codes, name + "_scale_inv": scales}
        stored |= {} if block else {name.replace("weight", "activation_scale"): torch.tensor(1.0)}
        return stored, Fp8Dequantize(None)._dequantize_one(codes, scales, weight.dtype)

    return encode


def in_mxfp4(name, weight):
    if not re.search(r"experts\..*_proj$", name):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
    stored = {name + "_blocks": codes, name + "_scales": scales}
    return stored, convert_moe_packed_tensors(codes, scales, dtype=weight.dtype)


# The model, its sizes, its quantization_config, and how a tensor is stored and what it then holds.
FORMATS = {
    "fp8 blocks": (
        "qwen3-moe-aligned",
        {},
        {"quant_method": "fp8", "weight_block_size": [16, 8]},
        in_fp8([16, 8]),
    ),
    "fp8 tensors": (
        "multimodal-mistral3",
        {},
        {"quant_method": "fp8", "weight_block_size": None},
        in_fp8(None),
    ),
    "mxfp4": (
        "gpt-oss",
        {"hidden_size": 64, "intermediate_size": 96},
        {"quant_method": "mxfp4"},
        in_mxfp4,
    ),
}


def write_quantized_model(folder, kind):
    """Returns the dequantised tensors."""
    name, sizes, settings, encode = FORMATS[kind]
    tiny.make_model(name, **sizes).bfloat16().save_pretrained(folder)
    stored, expanded = {}, {}
    for tensor, weight in product.read_weights(folder).items():
        own, expanded[tensor] = encode(tensor, weight.clone())
        stored |= own
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    product.write_json(folder / "config.json", config | {"quantization_config": settings})
    return expanded


@pytest.mark.parametrize("kind", FORMATS)
def test_quantized_weights_are_expanded_slice_by_slice(harness, tmp_path, out, kind):
    expected = write_quantized_model(tmp_path / "model", kind)
    options = {"recipe": oracle.Recipe(dtype="bf16"), "nproc": 4, "settings": {TP: 2}}
    run = harness.train(out, model=tmp_path / "model", max_steps=0, **options)
    torch.testing.assert_close(run.weights, expected, rtol=0, atol=0)
    assert "quantization_config" not in (out / "model" / "config.json").read_text()
    loss = product.run_json("eval", **harness.flags(model=tmp_path / "model", dtype="fp32"))["loss"]
    assert loss == pytest.approx(
        oracle.mean_loss(oracle.load(out / "model"), harness.samples).item(), rel=1e-5
    )


def test_an_adapter_merges_into_an_ordinary_model(harness, tmp_path, out):
    write_quantized_model(tmp_path / "model", "mxfp4")
    harness.train(out, recipe=oracle.BRIEF, model=tmp_path / "model", lora_rank=2)
    product.run("consolidate", out / "adapter", tmp_path / "merged", dtype="fp32")
    loss = product.run_json("eval", **harness.flags(model=out / "adapter", dtype="fp32"))["loss"]
    merged = oracle.mean_loss(oracle.load(tmp_path / "merged"), harness.samples).item()
    assert loss == pytest.approx(merged, rel=1e-5)


def test_scales_that_do_not_fit_are_named(harness, tmp_path):
    write_quantized_model(tmp_path, "fp8 blocks")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["weight_block_size"] = [16, 16]
    product.write_json(tmp_path / "config.json", config)
    assert "weight_block_size" in product.refusal("eval", **harness.flags(model=tmp_path))
    product.write_json(
        tmp_path / "config.json", config | {"quantization_config": {"quant_method": "awq"}}
    )
    assert "quant_method" in product.refusal("eval", **harness.flags(model=tmp_path))
