"""The engine groups a step's samples as it likes, and that changes nothing but rounding."""

import collections
import json
from dataclasses import replace

import gpus
import oracle
import product
import pytest
import tiny
import torch
from dummy_weights import write_dummy_model
from matrix import most_pairs, quick_ones_of
from oracle import Recipe
from product import MIB, STRESS, TP, offloaded

STAGE = "zero_optimization.stage"
FROM_HOST = {"activation_checkpointing.cpu_checkpointing": True}
# The samples have up to 40 tokens, and a step about 800.
GROUPINGS = {
    "one": {},
    "filled": {"pass_tokens": 90},
    "shorter than a sample": {"pass_tokens": 20},
    "tiled": {"recompute": True, "pass_tokens": 160, "tile_tokens": 40},
    "tiled from the host": {"pass_tokens": 160, "tile_tokens": 40},
}


def check_grouping(harness, out, grouping, settings, **options):
    settings = settings | (FROM_HOST if "host" in grouping else {})
    run = harness.check(out, settings=settings, micro_batch=1, **GROUPINGS[grouping], **options)
    assert (run.column("passes")[0] == 1) == (grouping == "one")
    assert ("in tiles of 40" in run.log) == ("tiled" in grouping)


@pytest.mark.gpu
@most_pairs(
    grouping=list(GROUPINGS),
    stage=[0, 2, 3],
    grid=["1x1", "1x3", "2x2"],
    dtype=["fp32", "bf16"],
    offload=["none", "cpu"],
)
def test_parity(harness, out, grouping, stage, grid, dtype, offload):
    tp, dp = map(int, grid.split("x"))
    # At the usual rate the last steps amplify rounding so much that PyTorch's own error is luck.
    recipe = replace(oracle.FULL_BATCH_BF16, lr=2e-3) if dtype == "bf16" else Recipe()
    options = {"recipe": recipe, "stage": stage, "nproc": tp * dp}
    settings = {TP: tp} | offloaded(offload, offload)
    check_grouping(harness, out, grouping, settings, stress_streams=STRESS, **options)


@gpus.needed
@pytest.mark.parametrize("grouping", ["filled", "tiled from the host"])
def test_parity_on_gpus(harness, out, grouping):
    options = {"name": "llama-64", "recipe": Recipe(dtype="bf16"), **gpus.flags(2)}
    check_grouping(harness, out, grouping, {}, **options)


def test_the_bound_decides_the_passes(harness, tmp_path):
    data = product.write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [5] * 10}] * 36)

    def passes(bound):
        options = {"data": data, "nproc": 2, "micro_batch": 2, "pass_tokens": bound}
        run = harness.train(tmp_path / str(bound), max_steps=1, **options)
        recorded = json.loads((run.output / "config.json").read_text())["zerotrain"]["pass_tokens"]
        return run.column("passes")[0], recorded

    expected = {0: (9, 0), 1: (18, 1), 59: (4, 59), 60: (3, 60), None: (1, 180), 999: (1, 180)}
    assert {bound: passes(bound) for bound in expected} == expected


def test_evaluation_gives_the_same_loss(harness):
    flags = harness.flags(nproc=2, dtype="fp32")
    expected = oracle.mean_loss(oracle.load(harness.model()), harness.samples).item()
    for bound in (None, 0, 50):
        loss = product.run_json("eval", pass_tokens=bound, **flags)["loss"]
        assert loss == pytest.approx(expected, rel=1e-5)


@gpus.needed
def test_no_rank_draws_all_the_long_samples(harness, tmp_path, out):
    samples = [{"input_ids": [5] * length} for length in (40, 4)] * 18
    data = product.write_jsonl(tmp_path / "data.jsonl", samples)
    machine = gpus.flags(2, values=False, report=tmp_path / "report.json")
    harness.train(out, data=data, micro_batch=1, no_export=True, **machine)
    first, second = (gpu["gemm_flops"] for gpu in gpus.counts(tmp_path / "report.json"))
    assert first == pytest.approx(second, rel=0.02)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The flags for a model whose blocks' activations are many times their input."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"intermediate_size": 4096, "max_position_embeddings": 512}
    tiny.make_model("llama-64", **sizes).save_pretrained(folder / "model")
    ids = torch.randint(tiny.VOCABULARY, (64, 256), generator=torch.Generator().manual_seed(0))
    data = product.write_jsonl(folder / "data.jsonl", [{"input_ids": i} for i in ids.tolist()])
    return {"model": folder / "model", "data": data, "seq_len": 256, "dtype": "fp32"}


def memory_for(samples, **flags):
    """A memory limit that holds the activations of that many samples, and not of one more."""
    more = product.run_json("plan", micro_batch=samples + 1, pass_tokens=0, **flags)
    return more["device_bytes"] - 1


@pytest.mark.parametrize("kind", quick_ones_of(["gathers", "offload", "nf4"], ["offload", "nf4"]))
def test_eight_recomputed_micro_batches_move_what_one_does(wide, tmp_path, kind):
    settings = {STAGE: 3} | (offloaded("cpu", "cpu") if kind == "offload" else {})
    flags = wide | {"recompute": True, "nproc": 2, "device": "cpu", "max_steps": 2}
    flags |= {"set": [f"{key}={value}" for key, value in settings.items()]}
    flags |= {"lora_rank": 4, "quantize_base": "nf4"} if kind == "nf4" else {}
    memory = memory_for(1, **flags)

    def transfers(accumulation):
        trace = tmp_path / f"{accumulation}.json"
        options = {"grad_accum": accumulation, "gpu_memory": memory, "trace": trace}
        run = product.train(tmp_path / str(accumulation), **flags, **options)
        assert run.column("passes") == [1, 1]
        spans = (event for event in json.loads(trace.read_text()) if event["ph"] == "X")
        lanes = range(2, 6)  # gather, reduce, upload, download
        return collections.Counter((s["tid"], s["name"]) for s in spans if s["tid"] in lanes)

    one = transfers(1)
    assert {"offload": "copy", "nf4": "expand"}.get(kind, "all-gather") in {name for _, name in one}
    assert transfers(8) == one


def test_by_default_a_pass_takes_at_most_half_of_the_free_memory(wide):
    flags = wide | {"device": "cpu", "grad_accum": 32}
    minimal = product.run_json("plan", pass_tokens=0, **flags)["device_bytes"]
    plan = product.run_json("plan", gpu_memory=minimal + 200 * MIB, **flags)
    assert minimal + 99 * MIB < plan["device_bytes"] <= minimal + 100 * MIB
    assert 256 < plan["pass_tokens"] < 32 * 256
    assert (
        product.run_json("plan", gpu_memory="1TiB", **flags | {"grad_accum": 64})["pass_tokens"]
        == 8192
    )


def test_a_resume_keeps_the_bound_while_it_fits(wide, tmp_path):
    flags = wide | {"device": "cpu", "grad_accum": 8, "save_steps": 2, "resume": "auto"}
    five = memory_for(5, **flags)
    whole = product.train(tmp_path / "whole", max_steps=4, gpu_memory=five, **flags)
    assert whole.column("passes") == [3] * 4

    product.train(tmp_path / "parts", max_steps=2, gpu_memory=five, **flags)
    parts = product.train(tmp_path / "parts", max_steps=4, **flags)
    assert parts.column("passes") == [3] * 4
    torch.testing.assert_close(parts.weights, whole.weights, rtol=0, atol=0)

    two = memory_for(2, **flags)
    tight = product.train(tmp_path / "parts", max_steps=5, gpu_memory=two, **flags)
    assert "the bound is lowered" in tight.log
    assert tight.column("passes")[-1] == 4


def test_the_heads_rows_are_a_bound_that_a_resume_keeps(harness, out):
    harness.train(out, head_rows=50, max_steps=1, save_steps=1)
    harness.check(out, resume="auto")
    assert json.loads((out / "config.json").read_text())["zerotrain"]["head_rows"] == 50


def test_the_heads_rows_shrink_with_the_memory(tmp_path):
    flags = {"model": write_dummy_model(tmp_path, "0.5b"), "seq_len": 4096, "dtype": "bf16"}
    minimal = product.run_json("plan", gpu_memory="80GiB", head_rows=512, **flags)["device_bytes"]
    assert product.run_json("plan", gpu_memory="80GiB", **flags)["head_rows"] == 4096
    tight = product.run_json("plan", gpu_memory=minimal, head_rows=4096, **flags)
    assert tight["fits"] and tight["head_rows"] == 512


def test_a_flag_beats_the_configs_recomputation(harness, out):
    harness.check(out, settings={"zerotrain.recompute": True}, recompute_level="elementwise")
    assert not json.loads((out / "config.json").read_text())["zerotrain"]["recompute"]
