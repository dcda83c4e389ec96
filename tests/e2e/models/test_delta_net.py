"""Gated DeltaNet over many chunks, and across the joins of packed samples."""

import random

import oracle
import product
import pytest
import tiny
import torch
from oracle import Recipe
from product import TP

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sizes", [{}, {"linear_key_head_dim": 128, "linear_value_head_dim": 128}])
def test_long_samples_with_a_long_memory(harness, tmp_path, out, sizes):
    """A run of one token has equal keys, on which an unstable inverse would fail."""
    model = tiny.make_model("qwen3.5", **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-8, 1, len(parameter)))
    model.save_pretrained(tmp_path / "model")
    rng = random.Random(0)
    lengths = [2300 if not sizes else 300, 64, 2, 63, 129, 257]
    samples = [{"input_ids": rng.choices(range(tiny.VOCABULARY), k=n)} for n in lengths]
    samples[-1]["input_ids"][20:220] = [9] * 200
    recipe = Recipe(steps=2, batch=6)
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)
    run = harness.train(out, recipe=recipe, model=tmp_path / "model", data=data, seq_len=2300)

    def each_alone(model, batch):
        sums = [oracle.mean_loss(model, [s]) * (len(s["input_ids"]) - 1) for s in batch]
        return sum(sums) / (sum(lengths) - len(lengths))

    expected = oracle.train(oracle.load(tmp_path / "model"), samples, recipe, each_alone)
    oracle.assert_matches(oracle.trajectory_of(run), expected)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "gemma4", "ministral3"])
def test_packed_samples_equal_the_same_alone(harness, name):
    flags = harness.flags(name, dtype="fp32", packing=True, seq_len=64, nproc=2)
    expected = oracle.mean_loss(oracle.load(harness.model(name)), harness.samples).item()
    assert product.run_json("eval", **flags)["loss"] == pytest.approx(expected, rel=1e-5)


def test_more_ranks_than_key_heads_are_refused(harness):
    flags = {"model": harness.model("qwen3.5"), "nproc": 4, "set": f"{TP}=4", "device": "cpu"}
    assert "linear_num_key_heads is only 3" in product.refusal("plan", **flags)
