"""What the published files of some families hold beside ordinary weights, or in another form."""

import json
import shutil

import oracle
import product
import pytest
import torch
from product import TP
from safetensors.torch import save_file


def rewritten(folder, copy, change):
    """A copy of the model in which each tensor is change(name, tensor), or is left out for None."""
    shutil.copytree(folder, copy)
    tensors = {name: change(name, t) for name, t in product.read_weights(folder).items()}
    kept = {name: t.contiguous() for name, t in tensors.items() if t is not None}
    save_file(kept, copy / "model.safetensors", {"format": "pt"})
    return copy


def with_transposed_experts(harness, tmp_path):
    def change(name, tensor):
        return tensor.mT if ".experts." in name else tensor

    return rewritten(harness.model("multimodal-qwen3-vl-moe"), tmp_path / "model", change)


def test_qwen3_vls_transposed_experts_stay_transposed(harness, tmp_path, out):
    name, model = "multimodal-qwen3-vl-moe", with_transposed_experts(harness, tmp_path)
    harness.train(out, name, model=model, max_steps=2, save_steps=2, nproc=2, settings={TP: 2})
    product.run("consolidate", out, tmp_path / "consolidated", model=model)
    run = harness.check(out, name, oracle.BRIEF, model=model, resume="auto", nproc=3)
    shapes = {name: t.shape for name, t in product.read_weights(model).items()}
    for weights in (run.weights, product.read_weights(tmp_path / "consolidated")):
        assert {name: t.shape for name, t in weights.items()} == shapes


def test_an_adapter_of_transposed_experts_is_pefts(harness, tmp_path, out):
    peft = pytest.importorskip("peft")
    model = with_transposed_experts(harness, tmp_path)
    harness.train(out, recipe=oracle.BRIEF, model=model, lora_rank=3)
    product.run("consolidate", out / "adapter", tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(oracle.load(model), out / "adapter")
    loss = product.run_json("eval", **harness.flags(model=out / "adapter", dtype="fp32"))["loss"]
    for theirs in (adapted, oracle.load(tmp_path / "merged")):
        assert loss == pytest.approx(oracle.mean_loss(theirs, harness.samples).item(), rel=1e-5)


def test_a_routers_bias_is_not_rounded_in_bf16(harness, tmp_path):
    """A constant changes no choice, unless bf16 then has no bits left for the differences."""
    given = harness.model("glm4-moe")
    shifted = rewritten(given, tmp_path / "model", lambda n, t: t + 64 if "e_score" in n else t)
    losses = [
        product.run_json("eval", **harness.flags(model=model, dtype="bf16"))["loss"]
        for model in (given, shifted)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=2e-5)

    run = harness.train(tmp_path / "out", model=shifted, max_steps=1, export_dtype="bf16")
    assert "gives no place" not in run.log
    for name, bias in product.read_weights(shifted).items():
        assert "e_score" not in name or torch.equal(run.weights[name], bias)


def test_a_missing_bias_is_named(harness, tmp_path):
    given = harness.model("glm4-moe")
    model = rewritten(given, tmp_path / "model", lambda n, t: None if "e_score" in n else t)
    refusal = product.refusal("eval", **harness.flags(model=model))
    assert "e_score_correction_bias is missing" in refusal


def test_transformers_gets_minimaxs_rotary_dim_from_the_export(harness, tmp_path, out):
    model = shutil.copytree(harness.model("minimax-m2"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"], config["partial_rotary_factor"]
    product.write_json(model / "config.json", config | {"rotary_dim": 4})
    harness.train(out, model=model, max_steps=0)
    losses = [
        oracle.mean_loss(oracle.load(folder), harness.samples).item()
        for folder in (out / "model", harness.model("minimax-m2"))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
