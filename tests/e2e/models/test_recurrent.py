"""Gated DeltaNet and Mamba-2 over many chunks, and across the joins of packed samples."""

import random
import shutil
from collections import Counter
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
import torch
from oracle import Recipe
from product import TP

pytestmark = pytest.mark.gpu


# The fused kernels take only the published head sizes. Mamba-2's heads of 80 are padded.
MAMBA = {"name": "nemotron-h", "ssm_state_size": 128, "n_groups": 2, "mamba_num_heads": 4}
FUSED = {
    "delta rule": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "Mamba-2": MAMBA | {"mamba_head_dim": 64},
    "padded Mamba-2": MAMBA | {"mamba_head_dim": 80},
}
UNFUSED = {"unfused delta rule": {}, "unfused Mamba-2": {"name": "nemotron-h"}}


def with_a_long_memory(folder, first_length, name="qwen3.5", **sizes):
    """Returns the flags and the samples. One sample repeats a token, so that its keys are equal, on
    which an unstable inverse would fail."""
    model = tiny.make_model(name, **sizes)
    for tensor, parameter in model.named_parameters():
        if tensor.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-8, 1, len(parameter)))
    model.save_pretrained(folder / "model")
    rng = random.Random(0)
    lengths = [first_length, 64, 2, 63, 129, 257]
    samples = [{"input_ids": rng.choices(range(tiny.VOCABULARY), k=n)} for n in lengths]
    samples[-1]["input_ids"][20:220] = [9] * 200
    data = product.write_jsonl(folder / "data.jsonl", samples)
    return {"model": folder / "model", "data": data, "seq_len": 2300}, samples


def each_alone(model, batch):
    targets = [len(sample["input_ids"]) - 1 for sample in batch]
    losses = (n * oracle.mean_loss(model, [s]) for n, s in zip(targets, batch, strict=True))
    return sum(losses) / sum(targets)


@pytest.mark.parametrize("kind", FUSED | UNFUSED)
def test_long_samples_with_a_long_memory(harness, tmp_path, out, kind):
    length = 300 if kind in FUSED else 2300
    flags, samples = with_a_long_memory(tmp_path, length, **(FUSED | UNFUSED)[kind])
    recipe = Recipe(steps=2, batch=6)
    run = harness.train(out, recipe=recipe, **flags)
    expected = oracle.train(oracle.load(flags["model"]), samples, recipe, each_alone)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@gpus.needed
@pytest.mark.parametrize(
    "sizes", [FUSED["delta rule"] | {"linear_num_key_heads": 2}, FUSED["Mamba-2"]]
)
def test_each_gradient_from_the_tensor_cores_is_as_accurate_as_pytorchs(harness, tmp_path, sizes):
    """One step of plain SGD, so that a weight's error is its gradient's. It takes four models,
    since the error of a tensor with one value for each head is partly luck."""
    exact = Recipe(steps=1, batch=6, optimizer="SGD", lr=1, weight_decay=0, clip=1e9)
    recipe = replace(exact, dtype="bf16")
    ours, pytorch = Counter(), Counter()
    for seed in range(4):
        flags, samples = with_a_long_memory(tmp_path / str(seed), 300, seed=seed, **sizes)
        flags |= {"micro_batch": 6, "export_dtype": "fp32", **gpus.flags(capability=86)}
        run = harness.train(tmp_path / f"out-{seed}", recipe=recipe, **flags)
        assert "warning" not in run.log
        expected, theirs = (
            oracle.train(oracle.load(flags["model"]), samples, r, each_alone).weights
            for r in (exact, recipe)
        )
        for name, weight in oracle.trajectory_of(run).weights.items():
            ours[name] += (weight - expected[name]).square().sum().item()
            pytorch[name] += (theirs[name] - expected[name]).square().sum().item()
    for name, squares in ours.items():
        assert squares**0.5 <= 3 * pytorch[name] ** 0.5, name


@pytest.mark.parametrize("kind", FUSED)
def test_generation_carries_the_fused_rules_state(harness, tmp_path, kind):
    model = with_a_long_memory(tmp_path, 70, **FUSED[kind])[0]["model"]
    shutil.copy(harness.model() / "tokenizer.json", model)
    prompt = "Low water at the old harbour. " * 4
    ours = product.run_json("generate", model=model, prompt=prompt, max_new_tokens=8, dtype="fp32")
    known = len(ours["prompt_token_ids"])
    ids = torch.tensor([ours["prompt_token_ids"] + ours["token_ids"]])
    assert known > 64
    assert ours["token_ids"] == oracle.load(model)(ids).logits[0, known - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", "gpt-oss", "gemma4", "ministral3", "lfm2", "nemotron-h"]
)
def test_packed_samples_equal_the_same_alone(harness, name):
    flags = harness.flags(name, dtype="fp32", packing=True, seq_len=64, nproc=2)
    expected = oracle.mean_loss(oracle.load(harness.model(name)), harness.samples).item()
    assert product.run_json("eval", **flags)["loss"] == pytest.approx(expected, rel=1e-5)


def test_more_ranks_than_key_heads_are_refused(harness):
    flags = {"model": harness.model("qwen3.5"), "nproc": 4, "set": f"{TP}=4", "device": "cpu"}
    assert "linear_num_key_heads is only 3" in product.refusal("plan", **flags)
